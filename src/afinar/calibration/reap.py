"""Choosing the experts to keep by REAP.

Lasby and others, "REAP the experts: why pruning prevails for one-shot MoE compression" (2025). An
expert's saliency is the mean, over the tokens that choose it, of the router's weight times the
length of its output. So one that is seldom chosen, but then does much, stays.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from afinar.calibration.journal import Journal
from afinar.calibration.walk import walk
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Array, Checkpoint, Tensor
from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.experts import is_router, stacks_of
from afinar.errors import InputError, refuse_any
from afinar.nn.experts import active_experts, expert_layers
from afinar.nn.loading import converted_names, skeleton_of, stored_names
from afinar.pruning.experts import ExpertCut, layer_of, with_count
from afinar.wording import counted


def saliencies(model: Checkpoint, calibration: Calibration) -> dict[int, Array]:
    """For each expert of each layer. One that no token chose has 0."""
    journal = Journal(model, calibration, "experts", 0)

    def watch(name: str, lengths: Sequence[torch.Tensor]) -> None:
        means = np.array([float(own.sum()) / max(len(own), 1) for own in lengths])
        if not np.isfinite(means).all():
            raise InputError(f"The outputs of {name} overflow on the calibration data.")
        journal.keep(name, {"saliency": Tensor.of(means, name)})

    deque(walk(model, calibration, journal, watch_experts=watch), maxlen=0)
    return {layer_of(name): parts["saliency"].numpy() for name, parts in journal.results.items()}


def plan(model: Checkpoint, count: int) -> ExpertCut:
    """What follows the number of experts is found by building the model with the new number."""
    skeleton = skeleton_of(model)
    modules = expert_layers(model, skeleton)
    layers = {layer_of(name): list(layer.values()) for name, layer in modules.items()}
    stacks = [stack for layer in layers.values() for stack in layer]
    if not stacks or len(layers) < len(modules) or len({stack.count for stack in stacks}) > 1:
        raise InputError(f"{model.name} is not a mixture of experts that afinar can prune.")
    groups = _checked_groups(model, skeleton.config.get_text_config(), stacks[0].count, count)

    smaller = skeleton_of(replace(model, files=with_count(model, stacks[0].count, count)))
    before, after = skeleton.state_dict(), smaller.state_dict()
    stored = stored_names(model, skeleton)
    own = {f"{name}.{key}" for name, layer in modules.items() for key in layer}
    axes, problems = {}, []
    for name, weight in before.items():
        sizes = zip(weight.shape, after[name].shape, strict=True)
        changes = {axis: pair for axis, pair in enumerate(sizes) if pair[0] != pair[1]}
        follows = list(changes.values()) == [(stacks[0].count, count)]
        is_lookup = name in stored and is_router(name) and not is_float(model[stored[name]].dtype)
        if name in own:
            problems += [] if follows else [f"{name} has no setting in the config"]
        elif follows and name in stored and layer_of(name) in layers:
            [axes[stored[name]]] = changes
        elif changes or is_lookup:  # a table from tokens to experts' numbers
            problems.append(f"{name} depends on them in another way")
    refuse_any(problems, f"The experts of {model.name} cannot be pruned")

    placed = {*stored.values(), *converted_names(model, skeleton)}
    has_predictor = any(stack.names[0] not in placed for stack in stacks_of(model).values())
    unused = {name for name in model if name not in placed} if has_predictor else set()
    return ExpertCut(model, count, groups, layers, axes, unused)


def _checked_groups(model: Checkpoint, config: Any, present: int, count: int) -> int:
    if count >= present:
        raise InputError(f"{model.name} has {counted(present, 'expert')} a layer. Choose fewer.")
    groups, active = getattr(config, "n_group", None) or 1, active_experts(config) or 1
    if groups == 1:
        if count < active:
            raise InputError(
                f"{model.name} runs {active} experts for a token. Keep at least so many."
            )
        return 1
    # A group is scored by its two best experts.
    least = groups * max(2, -(-active // (getattr(config, "topk_group", None) or groups)))
    if count % groups or count < least:
        raise InputError(
            f"{model.name} routes among {groups} equal groups of experts. Keep a multiple of "
            f"{groups}, and at least {least}."
        )
    return groups
