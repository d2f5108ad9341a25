"""Quantizing each linear layer so that its outputs stay closest to the original model's.

The layers before it are already quantized, so its inputs x have drifted from the original's. Part
of that drift follows linearly from x, and least squares moves the weight to cancel that part, as
in GPTAQ and Qronos. The moved weight is then rounded with error feedback.
"""

from collections.abc import Collection, Mapping

import numpy as np
import torch

from afinar.calibration.feedback import Feedback
from afinar.calibration.journal import Journal, Parts
from afinar.calibration.layered import weights_by_use
from afinar.calibration.linear import Linear, key_of
from afinar.calibration.walk import walk
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Array, Checkpoint, Tensor
from afinar.checkpoint.experts import stacked_tensors
from afinar.checkpoint.names import natural_order
from afinar.checkpoint.views import regrouped, transposed
from afinar.codecs import schemes
from afinar.codecs.ggml import BlockType
from afinar.codecs.integer_grid import Grid
from afinar.codecs.levels import has_codebook, levels_for
from afinar.codecs.stacks import stacked_codes
from afinar.errors import refuse_any
from afinar.nn.loading import to_torch
from afinar.quantization.engine import Calibrated

_STATISTICS = _IMPORTANCE, _TOKENS = "importance", "tokens"
"""Among a weight's parts in the journal: each input's mean square, and how many tokens came."""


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
    model: Checkpoint,
    calibration: Calibration,
    codecs: Mapping[str, BlockType | Grid],
    groups: Mapping[str, tuple[int, int]] | None = None,
) -> Calibrated:
    """`groups` are for the weights whose blocks take their columns as `regrouped` orders them."""
    groups = groups or {}
    journal = journal_of(model, calibration, codecs, ["gptq", _STATISTICS, groups])
    uses, stacks = weights_by_use(model), stacked_tensors(model)

    def codes_of(key: str) -> Parts:
        return {k: part for k, part in journal.results[key].items() if k not in _STATISTICS}

    def keys_of(name: str) -> list[str]:
        return [key_of(name, i) for i in range(stacks[name].count)] if name in stacks else [name]

    def matrix_of(name: str, key: str) -> Tensor:
        """A quantized weight, as [outputs, inputs]."""
        matrix = decoded(codes_of(key), model[name], codecs[name], name in uses.transposed)
        return regrouped(matrix, groups[name][::-1]) if name in groups else matrix

    def tensor_of(name: str) -> Tensor:
        if name in stacks:
            parts = [codes_of(key) for key in keys_of(name)]
            found = stacked_codes(parts, stacks[name].shape, model[name], codecs[name])
        else:
            found = matrix_of(name, name)
        return transposed(found) if name in uses.transposed else found

    hessian, feedback = None, None
    for linear in walk(model, calibration, journal, with_original=bool(codecs)):
        name, key = linear.name, linear.key
        if key not in journal.results:
            parts = _statistics(linear)
            if codec := codecs.get(name):
                stored = linear.regrouped(groups[name]) if name in groups else linear
                own, in_groups = stored.inputs.hessian, has_codebook(codec)
                if not (feedback and own is hessian and feedback.in_groups == in_groups):
                    hessian, feedback = own, Feedback.of(own, in_groups)
                parts |= _rounded(stored, feedback, model[name], codec)
            journal.keep(key, parts)
        if name in codecs and not linear.is_head:
            linear.weight = to_torch(matrix_of(name, key), torch.float32).to(linear.weight.device)

    def gathered(name: str, what: str) -> Array:
        return np.concatenate([journal.results[key][what].numpy() for key in keys_of(name)])

    reached = [name for name in model if keys_of(name)[0] in journal.results]
    _refuse_unreached(codecs.keys() - set(reached) - uses.tables)
    return Calibrated(
        {name: tensor_of(name) for name in reached if name in codecs},
        {name: gathered(name, _IMPORTANCE) for name in reached},
        {name: gathered(name, _TOKENS) for name in reached},
    )


def journal_of(
    model: Checkpoint,
    calibration: Calibration,
    codecs: Mapping[str, BlockType | Grid],
    purpose: object,
) -> Journal:
    expected = sum(model[name].size * _bits(codec) / 8 for name, codec in codecs.items())
    types = {name: c.name if isinstance(c, BlockType) else repr(c) for name, c in codecs.items()}
    return Journal(model, calibration, [purpose, types], int(expected))


def decoded(parts: Parts, like: Tensor, codec: BlockType | Grid, is_transposed: bool) -> Tensor:
    """One of the matrices of `like`, as [outputs, inputs]."""
    shape = like.shape[-2:][:: -1 if is_transposed else 1]
    return schemes.decode(parts, shape, like.dtype, codec, like.label)


def _statistics(linear: Linear) -> dict[str, Tensor]:
    inputs = linear.inputs
    found = {_IMPORTANCE: inputs.squares.cpu().numpy(), _TOKENS: np.array([inputs.tokens])}
    return {what: Tensor.of(array, linear.name) for what, array in found.items()}


def _rounded(linear: Linear, feedback: Feedback, like: Tensor, codec: BlockType | Grid) -> Parts:
    importance = linear.inputs.hessian.diagonal().clone().cpu().numpy()
    target = _target(linear, feedback)
    matrix = Tensor.of(target.cpu().numpy(), like.label).astype(like.dtype)
    levels = levels_for(matrix, codec, importance)
    return levels.parts(feedback.codes(target, levels))


def _bits(codec: BlockType | Grid) -> float:
    return 8 * codec.nbytes / codec.length if isinstance(codec, BlockType) else codec.bits


def _target(linear: Linear, feedback: Feedback) -> torch.Tensor:
    """A pruned weight's zeros stay, and so does all of a head, which may be the embedding too."""
    weight = linear.weight
    if linear.is_head or not linear.inputs.originals:
        return weight
    return feedback.divide(weight @ linear.inputs.drift).mul_(weight != 0).add_(weight)
