"""Applying a method to every tensor of some models, and accounting for those it cannot take."""

import fnmatch
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.names import embedding_name
from afinar.checkpoint.views import equal
from afinar.errors import InputError, refuse_any, suggestion
from afinar.merging import heads
from afinar.merging.methods import Method
from afinar.merging.operands import Operands, Parameters

OnMismatch = Literal["error", "keep-base", "skip"]


@dataclass(frozen=True)
class Blend:
    """Models with the same tensor names, and how to merge them."""

    method: Method
    lead: Checkpoint
    """The base, or else the first model: it supplies whatever is not merged."""
    models: Sequence[Checkpoint]
    base: Checkpoint | None
    """The base, if the method uses one."""
    parameters: Callable[[str], tuple[Sequence[Parameters], Parameters]]
    """Each model's own parameters for a tensor, and the shared ones."""


@dataclass(frozen=True)
class Policy:
    seed: int = 0
    on_mismatch: OnMismatch = "error"
    only: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def selects(self, name: str) -> bool:
        wanted = not self.only or any(_matches(name, pattern) for pattern in self.only)
        return wanted and not any(_matches(name, pattern) for pattern in self.exclude)


@dataclass
class Merged:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    blended: dict[str, Operands] = field(default_factory=dict)
    """What each was made of, for those that were merged and not copied."""
    averaged: list[str] = field(default_factory=list)
    """Those that were averaged instead, since the base has none to measure a change from."""
    warnings: list[str] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)


def merge_tensors(blends: Sequence[Blend], policy: Policy, borrowed: Collection[str]) -> Merged:
    """The lazy result of all the blends, which share no tensor name.

    `borrowed` are the tensors that the base has only from one of the models.
    """
    names = [name for blend in blends for name in blend.lead]
    _check_patterns(policy, names)
    merged = Merged()
    for blend in blends:
        inputs = list(dict.fromkeys([blend.lead, *blend.models]))
        for name in dict.fromkeys(name for model in inputs for name in model):
            _merge_one(name, blend, inputs, policy, merged, is_borrowed=name in borrowed)
    remedy = "To go on without them, use --on-mismatch keep-base or skip."
    embedding = embedding_name(names)
    if embedding and any(problem.startswith(embedding) for problem in merged.mismatches):
        remedy = f"To align vocabularies by token, use --tokenizer union or base. {remedy}"
    refuse_any(merged.mismatches, "The models do not match", remedy)
    if not merged.tensors:
        raise InputError("No tensor is left to write.")
    return merged


def _merge_one(
    name: str,
    blend: Blend,
    inputs: list[Checkpoint],
    policy: Policy,
    merged: Merged,
    *,
    is_borrowed: bool,
) -> None:
    kept = blend.lead.get(name)
    present = [model[name] for model in inputs if name in model]
    if not policy.selects(name):
        if kept:
            merged.tensors[name] = kept.astype(kept.dtype)
    elif all(tensor.dtype.kind in "biu" for tensor in present):
        # Positions, masks and counters: an average of them means nothing.
        if kept:
            merged.tensors[name] = kept
        if len(present) < len(inputs) or not all(equal(present[0], t) for t in present[1:]):
            fate = f"copied from {blend.lead.name}" if kept else "left out"
            merged.warnings.append(f"{name} holds integers that the models differ on: {fate}.")
    elif problem := _mismatch(name, inputs):
        if policy.on_mismatch == "error":
            merged.mismatches.append(problem)
        elif policy.on_mismatch == "keep-base" and kept:
            merged.tensors[name] = kept.astype(kept.dtype)
            merged.warnings.append(f"{problem}: copied from {blend.lead.name}.")
        else:
            merged.warnings.append(f"{problem}: left out.")
    elif is_borrowed and blend.base is not None:
        own = [model[name] for model in blend.models]
        merged.tensors[name] = heads.averaged(
            own, blend.parameters(name)[0], f"Merged tensor {name}"
        )
        merged.averaged.append(name)
    else:
        base = None if blend.base is None else blend.base[name]
        models = [model[name] for model in blend.models]
        try:
            operands = Operands(models, base, *blend.parameters(name), f"{policy.seed}/{name}")
            read = blend.method.merge(operands)
        except InputError as error:
            raise InputError(f"{error} (First met at tensor {name}.)") from None
        merged.tensors[name] = operands.result(read, f"Merged tensor {name}")
        merged.blended[name] = operands


def _mismatch(name: str, inputs: Sequence[Checkpoint]) -> str | None:
    if lacking := [model.name for model in inputs if name not in model]:
        return f"{name} is missing from {', '.join(lacking)}"
    first = inputs[0]
    for model in inputs:
        if not is_float(model[name].dtype):
            return f"{name} is {model[name].dtype} in {model.name}, which cannot be merged"
        if model[name].shape != first[name].shape:
            shapes = (f"{list(m[name].shape)} in {m.name}" for m in (first, model))
            return f"{name} is {' and '.join(shapes)}"
    return None


def _matches(name: str, pattern: str) -> bool:
    """A pattern is part of a name, or with wildcards the whole of it."""
    return pattern in name or fnmatch.fnmatchcase(name, pattern)


def _check_patterns(policy: Policy, names: Collection[str]) -> None:
    for pattern in (*policy.only, *policy.exclude):
        if not any(_matches(name, pattern) for name in names):
            raise InputError(f"'{pattern}' matches no tensor.{nearest_part(pattern, names)}")
    if not any(map(policy.selects, names)):
        raise InputError("The patterns leave no tensor to merge.")


def nearest_part(pattern: str, names: Collection[str]) -> str:
    return suggestion(pattern, {*names, *(part for name in names for part in name.split("."))})
