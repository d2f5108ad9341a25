"""Quantizing each linear layer so that its outputs stay closest to the original model's.

The layers before it are already quantized, so its inputs x have drifted from the original's. Part
of that drift follows linearly from x, and least squares moves the weight to cancel that part, as
in GPTAQ and Qronos. The moved weight is then rounded with error feedback.
"""

from collections.abc import Collection, Mapping

import torch

from afinar.calibration.feedback import Feedback
from afinar.calibration.journal import Journal, Parts
from afinar.calibration.layered import weights_by_use
from afinar.calibration.walk import Linear, walk
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.names import natural_order
from afinar.checkpoint.views import transposed
from afinar.codecs import schemes
from afinar.codecs.ggml import BlockType
from afinar.codecs.integer_grid import Grid
from afinar.codecs.levels import has_codebook, levels_for
from afinar.errors import refuse_any
from afinar.nn.loading import to_torch
from afinar.quantization.engine import Calibrated

_IMPORTANCE = "importance"
"""Among a weight's parts in the journal, the mean square of each of its inputs."""


def linear_weights(model: Checkpoint, quantized: Collection[str]) -> frozenset[str]:
    """The weights that calibration reaches. Of the others, only lookup tables may be quantized."""
    uses = weights_by_use(model)
    _refuse_unreached(set(quantized) - uses.linears - uses.tables)
    return uses.linears


def _refuse_unreached(names: Collection[str]) -> None:
    refuse_any(
        sorted(names, key=natural_order),
        "Calibration cannot reach these, which the language model does not run as linear layers",
        "Leave them out with --tensor-type PATTERN=keep, or quantize without calibration.",
    )


def gptq(
    model: Checkpoint, calibration: Calibration, codecs: Mapping[str, BlockType | Grid]
) -> Calibrated:
    expected = sum(model[name].size * _bits(codec) / 8 for name, codec in codecs.items())
    types = {name: c.name if isinstance(c, BlockType) else repr(c) for name, c in codecs.items()}
    journal = Journal(model, calibration, ["gptq", types], int(expected))

    def matrix_of(name: str) -> Tensor:
        """A quantized weight, as [outputs, inputs]."""
        parts, like = dict(journal.results[name]), model[name]
        inputs = parts.pop(_IMPORTANCE).size
        return schemes.decode(
            parts, (like.size // inputs, inputs), like.dtype, codecs[name], like.label
        )

    hessian, feedback = None, None
    for linear in walk(model, calibration, journal, with_original=bool(codecs)):
        name, inputs = linear.name, linear.inputs
        if name in codecs:
            if name not in journal.results:
                in_groups = has_codebook(codecs[name])
                if not (feedback and inputs.hessian is hessian and feedback.in_groups == in_groups):
                    hessian, feedback = inputs.hessian, Feedback.of(inputs.hessian, in_groups)
                journal.keep(name, _rounded(linear, feedback, model[name], codecs[name]))
            if not linear.is_head:
                linear.weight = to_torch(matrix_of(name), torch.float32).to(linear.weight.device)
        elif name not in journal.results:
            journal.keep(name, {_IMPORTANCE: Tensor.of(inputs.squares.cpu().numpy(), name)})

    uses = weights_by_use(model)
    _refuse_unreached(codecs.keys() - journal.results.keys() - uses.tables)
    matrices = {name: matrix_of(name) for name in journal.results if name in codecs}
    return Calibrated(
        {name: transposed(m) if name in uses.transposed else m for name, m in matrices.items()},
        {name: parts[_IMPORTANCE].numpy() for name, parts in journal.results.items()},
    )


def _rounded(linear: Linear, feedback: Feedback, like: Tensor, codec: BlockType | Grid) -> Parts:
    importance = linear.inputs.hessian.diagonal().clone().cpu().numpy()
    target = _target(linear, feedback)
    matrix = Tensor.of(target.cpu().numpy(), like.label).astype(like.dtype)
    levels = levels_for(matrix, codec, importance)
    parts = levels.parts(feedback.codes(target, levels))
    return {**parts, _IMPORTANCE: Tensor.of(importance, like.label)}


def _bits(codec: BlockType | Grid) -> float:
    return 8 * codec.nbytes / codec.length if isinstance(codec, BlockType) else codec.bits


def _target(linear: Linear, feedback: Feedback) -> torch.Tensor:
    """A pruned weight's zeros stay, and so does all of a head, which may be the embedding too."""
    weight = linear.weight
    if linear.is_head:
        return weight
    return feedback.divide(weight @ linear.inputs.drift).mul_(weight != 0).add_(weight)
