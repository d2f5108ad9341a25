"""Pruning with data. Each result is lazy: `prepare` runs its walk through the model."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from afinar.calibration import neurons, sparsity
from afinar.calibration.layered import weights_by_use
from afinar.calibration.spill import Spill
from afinar.calibration.walk import Linear, walk
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Array, Checkpoint, Tensor
from afinar.checkpoint.layers import main_stack
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.views import deferred
from afinar.errors import InputError, refuse_any
from afinar.nn.loading import running_models
from afinar.pruning.depth import layers_are_alike, without_layers
from afinar.pruning.engine import Calibrated
from afinar.pruning.targets import Amount
from afinar.pruning.width import find_mlps, narrowed


def pruners(calibration: Calibration, data: Path) -> Calibrated:
    return Calibrated(
        data,
        calibration.warnings,
        shallower=partial(shallower, calibration),
        narrower=partial(narrower, calibration),
        sparser=partial(sparser, calibration),
    )


def shallower(
    calibration: Calibration, model: Checkpoint, depth: int
) -> tuple[Checkpoint, Callable[[], list[int]]]:
    """The model with `depth` layers, and a function that gives the numbers of those that went.

    They are the layers whose output points most nearly the way that their input does, which is
    ShortGPT's block influence (Men and others, 2024).
    """
    _, present = main_stack(model)
    if depth >= present:
        raise InputError(f"{model.name} has {present} layers. Choose a smaller depth.")

    @once
    @running_models()
    def dropped() -> list[int]:
        similarity: dict[int, float] = defaultdict(float)

        def watch(layer: int, before: torch.Tensor, after: torch.Tensor) -> None:
            similarity[layer] += float(torch.cosine_similarity(before, after, dim=-1).sum())

        deque(walk(model, calibration, watch=watch), maxlen=0)
        return sorted(sorted(range(present), key=lambda layer: similarity[layer])[depth:])

    result = once(lambda: without_layers(model, dropped()))
    if not layers_are_alike(model):  # then not even the config is known until the choice is made
        return result(), dropped
    like = without_layers(model, range(depth, present))
    return _awaiting(like, like, result), dropped


def narrower(calibration: Calibration, model: Checkpoint, width: int) -> Checkpoint:
    mlps = find_mlps(model, width)
    kept: dict[str, Array] = {}

    def refit(linear: Linear) -> torch.Tensor:
        indices, weight = neurons.refit(linear.weight, linear.inputs, width)
        kept[linear.name] = indices.cpu().numpy()
        return weight

    def kept_by(reader: str) -> Array:
        refitted.preparations[-1]()
        return kept[reader]

    refitted = _changed(model, calibration, [mlp.reader for mlp in mlps], refit)
    return narrowed(refitted, [(mlp, partial(kept_by, mlp.reader)) for mlp in mlps], width)


def sparser(
    calibration: Calibration, model: Checkpoint, names: Sequence[str], method: str, amount: Amount
) -> Checkpoint:
    with running_models():
        linears, tables = weights_by_use(model)
    refuse_any(
        [name for name in names if name not in linears or name in tables],
        "Calibration cannot reach these, which are not linear layers of the language model",
        "Spare them with --exclude, or use --method magnitude.",
    )
    prune = sparsity.METHODS[method]
    return _changed(model, calibration, names, lambda at: prune(at.weight, at.inputs, amount))


def _changed(
    model: Checkpoint,
    calibration: Calibration,
    names: Sequence[str],
    change: Callable[[Linear], torch.Tensor],
) -> Checkpoint:
    """The model with these weights changed in turn, each on inputs that come through the last."""
    decoded = {name: replace(model[name], encoding=None) for name in names}

    @once
    @running_models()
    def weights() -> dict[str, Tensor]:
        spill, found = Spill(sum(decoded[name].nbytes for name in names)), {}
        for linear in walk(model, calibration):
            if linear.name in decoded:
                linear.weight, original = change(linear), model[linear.name]
                array = (linear.weight.T if linear.transposed else linear.weight).cpu().numpy()
                stored = Tensor.of(array, original.label).astype(original.dtype)
                found[linear.name] = spill.keep(stored)
        return found

    return _awaiting(replace(model, tensors={**model, **decoded}), names, weights)


def _awaiting(
    like: Checkpoint, names: Iterable[str], work: Callable[[], Mapping[str, Tensor]]
) -> Checkpoint:
    """`like`, but that these tensors' values will come from `work`."""

    def made(name: str) -> Tensor:
        return work()[name]

    tensors = {name: deferred(like[name], partial(made, name)) for name in names}
    return replace(like, tensors={**like, **tensors}, preparations=(*like.preparations, work))
