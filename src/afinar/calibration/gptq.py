"""Quantizing each linear layer so that its outputs stay closest to the original model's.

The layers before it are already quantized, so its inputs x have drifted from the original's. Part
of that drift follows linearly from x, and least squares moves the weight to cancel that part, as
in GPTAQ and Qronos. The moved weight is then rounded with error feedback.
"""

from collections.abc import Collection, Mapping

import torch

from afinar.calibration.feedback import Feedback
from afinar.calibration.layered import weights_by_use
from afinar.calibration.spill import Spill
from afinar.calibration.walk import Linear, walk
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.names import natural_order
from afinar.checkpoint.views import transposed
from afinar.codecs import schemes
from afinar.codecs.ggml import BlockType
from afinar.codecs.integer_grid import Grid
from afinar.codecs.levels import levels_for
from afinar.errors import refuse_any
from afinar.nn.loading import to_torch
from afinar.quantization.engine import Calibrated


def linear_weights(model: Checkpoint, quantized: Collection[str]) -> frozenset[str]:
    """The weights that calibration reaches. Of the others, only lookup tables may be quantized."""
    linears, tables = weights_by_use(model)
    _refuse_unreached(set(quantized) - linears - tables)
    return linears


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
    spill, result = Spill(int(expected)), Calibrated({}, {})
    hessian = None
    for linear in walk(model, calibration, with_original=bool(codecs)):
        name, inputs = linear.name, linear.inputs
        if name not in codecs:
            result.importance[name] = inputs.squares.cpu().numpy()
            continue
        if inputs.hessian is not hessian:
            hessian, feedback = inputs.hessian, Feedback.of(inputs.hessian)
        importance = result.importance[name] = hessian.diagonal().clone().cpu().numpy()
        target = _target(linear, feedback)
        matrix = Tensor.of(target.cpu().numpy(), model[name].label).astype(model[name].dtype)
        levels = levels_for(matrix, codecs[name], importance)
        parts = levels.parts(feedback.codes(target, levels))
        kept = {key: spill.keep(part) for key, part in parts.items()}
        encoded = schemes.decode(kept, matrix.shape, matrix.dtype, codecs[name], matrix.label)
        result.tensors[name] = transposed(encoded) if linear.transposed else encoded
        if not linear.is_head:
            linear.weight = to_torch(encoded, torch.float32).to(target.device)
    _, tables = weights_by_use(model)
    _refuse_unreached(codecs.keys() - result.tensors.keys() - tables)
    return result


def _bits(codec: BlockType | Grid) -> float:
    return 8 * codec.nbytes / codec.length if isinstance(codec, BlockType) else codec.bits


def _target(linear: Linear, feedback: Feedback) -> torch.Tensor:
    """A pruned weight's zeros stay, and so does all of a head, which may be the embedding too."""
    weight = linear.weight
    if linear.is_head:
        return weight
    return feedback.divide(weight @ linear.inputs.drift).mul_(weight != 0).add_(weight)
