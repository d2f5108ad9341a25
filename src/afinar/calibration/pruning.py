"""Pruning with data. Each result is lazy: `prepare` runs its walk through the model."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from afinar.calibration import neurons, reap, sparsity
from afinar.calibration.journal import Journal, Parts
from afinar.calibration.layered import weights_by_use
from afinar.calibration.linear import Linear, key_of
from afinar.calibration.memory import check_memory
from afinar.calibration.walk import walk
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Array, Checkpoint, Tensor
from afinar.checkpoint.experts import stacked_tensors
from afinar.checkpoint.layers import main_stack
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.views import deferred
from afinar.codecs.stacks import stacked
from afinar.errors import InputError, refuse_any
from afinar.nn.loading import running_models, to_torch
from afinar.pruning.depth import layers_are_alike, without_layers
from afinar.pruning.engine import Calibrated
from afinar.pruning.experts import Kept
from afinar.pruning.targets import Amount
from afinar.pruning.width import find_mlps, narrowed
from afinar.wording import counted

_Change = Mapping[str, torch.Tensor]
"""A linear layer's new `weight`, as [outputs, inputs], and whatever else is to be kept."""


def pruners(calibration: Calibration) -> Calibrated:
    return Calibrated(
        calibration.files,
        calibration.warnings,
        shallower=partial(shallower, calibration),
        fewer_experts=partial(fewer_experts, calibration),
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
        raise InputError(f"{model.name} has {counted(present, 'layer')}. Choose a smaller depth.")
    with running_models():
        check_memory(model, calibration, hessians=0)

    @once
    @running_models()
    def dropped() -> list[int]:
        journal, sums = Journal(model, calibration, "depth", 0), defaultdict[int, float](float)

        def watch(layer: int, before: torch.Tensor, after: torch.Tensor) -> None:
            sums[layer] += float(torch.cosine_similarity(before, after, dim=-1).sum())
            journal.keep(str(layer), {"similarity": Tensor.of(np.array([sums[layer]]), "A sum")})

        def similarity(layer: int) -> float:
            return float(journal.results[str(layer)]["similarity"].numpy()[0])

        deque(walk(model, calibration, journal, watch=watch), maxlen=0)
        return sorted(sorted(range(present), key=similarity)[depth:])

    result = once(lambda: without_layers(model, dropped()))
    if not layers_are_alike(model):  # then not even the config is known until the choice is made
        return result(), dropped
    like = without_layers(model, range(depth, present))
    return _awaiting(like, like, result), dropped


def fewer_experts(
    calibration: Calibration, model: Checkpoint, count: int
) -> tuple[Checkpoint, Callable[[], Kept]]:
    """The model with `count` experts in each layer, and a function that gives those that stay."""
    with running_models():
        cut = reap.plan(model, count)
        check_memory(model, calibration, hessians=0)
    kept = once(running_models()(lambda: cut.best(reap.saliencies(model, calibration))))
    like = cut.keeping(dict.fromkeys(cut.layers, range(count)))
    return _awaiting(like, cut.changed(like), once(lambda: cut.keeping(kept()))), kept


def narrower(calibration: Calibration, model: Checkpoint, width: int) -> Checkpoint:
    mlps = find_mlps(model, width)

    def refit(linear: Linear) -> _Change:
        neurons_kept, weight = neurons.refit(linear.weight, linear.inputs, width)
        return {"weight": weight, "kept": neurons_kept}

    def kept_by(reader: str) -> Array:
        return changes()[reader]["kept"].numpy()

    with running_models():
        check_memory(model, calibration, hessians=4)
    readers = [mlp.reader for mlp in mlps]
    refitted, changes = _changed(model, calibration, readers, refit, f"width {width}")
    return narrowed(refitted, [(mlp, partial(kept_by, mlp.reader)) for mlp in mlps], width)


def sparser(
    calibration: Calibration, model: Checkpoint, names: Sequence[str], method: str, amount: Amount
) -> Checkpoint:
    with running_models():
        check_memory(model, calibration, hessians=0 if method == "wanda" else 4)
        uses = weights_by_use(model)
    refuse_any(
        [name for name in names if name not in uses.linears or name in uses.tables],
        "Calibration cannot reach these, which are not linear layers of the language model",
        "Spare them with --exclude, or use --method magnitude.",
    )

    def prune(linear: Linear) -> _Change:
        return {"weight": sparsity.METHODS[method](linear.weight, linear.inputs, amount)}

    return _changed(model, calibration, names, prune, f"{method} {amount}")[0]


def _changed(
    model: Checkpoint,
    calibration: Calibration,
    names: Sequence[str],
    change: Callable[[Linear], _Change],
    purpose: str,
) -> tuple[Checkpoint, Callable[[], Mapping[str, Parts]]]:
    """The model with these weights changed in turn, each on inputs that come through the last.
    Also a function that gives all of each change."""
    decoded = {name: replace(model[name], encoding=None) for name in names}

    def as_stored(linear: Linear) -> Parts:
        arrays = {key: value.cpu().numpy() for key, value in change(linear).items()}
        weight, like = arrays.pop("weight"), model[linear.name]
        stored = Tensor.of(weight.T if linear.transposed else weight, like.label).astype(like.dtype)
        return {"weight": stored} | {key: Tensor.of(array, key) for key, array in arrays.items()}

    @once
    @running_models()
    def changes() -> Mapping[str, Parts]:
        expected = sum(tensor.nbytes for tensor in decoded.values())
        journal = Journal(model, calibration, [purpose, names], expected)
        for linear in walk(model, calibration, journal):
            if linear.name in decoded:
                kept = journal.results.get(linear.key)
                kept = kept or journal.keep(linear.key, as_stored(linear))
                weight = to_torch(kept["weight"], torch.float32).to(linear.weight.device)
                linear.weight = weight.T if linear.transposed else weight
        return journal.results

    stacks = stacked_tensors(model)

    def weight_of(name: str) -> Tensor:
        if name not in stacks:
            return changes()[name]["weight"]
        return stacked([changes()[key_of(name, i)]["weight"] for i in range(stacks[name].count)])

    weights = once(lambda: {name: weight_of(name) for name in names})
    return _awaiting(replace(model, tensors={**model, **decoded}), names, weights), changes


def _awaiting(
    like: Checkpoint, names: Iterable[str], work: Callable[[], Mapping[str, Tensor]]
) -> Checkpoint:
    """`like`, but that these tensors' values will come from `work`."""

    def made(name: str) -> Tensor:
        return work()[name]

    tensors = {name: deferred(like[name], partial(made, name)) for name in names}
    return replace(like, tensors={**like, **tensors}, preparations=(*like.preparations, work))
