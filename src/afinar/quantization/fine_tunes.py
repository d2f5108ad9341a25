"""Checking that a quantization keeps what a model's fine-tuning taught it."""

from collections import Counter
from dataclasses import replace

from afinar.adapters.low_rank import Folded
from afinar.adapters.rounding import folded_onto, started_on, trained_for
from afinar.checkpoint import Checkpoint, Json
from afinar.errors import InputError
from afinar.quantization.dithering import dithered
from afinar.quantization.planning import Plan

_FINE = ("q8_0", "int8")
"""Their steps are about as small as a fine-tune's changes, so much of those is kept."""


def is_as_trained(model: Checkpoint, options: Json) -> bool:
    """Whether these options round the model just as its training did."""
    return options == {"type": trained_for(model.provenance)}


def as_rounded_in_training(model: Checkpoint, plan: Plan) -> Checkpoint:
    """For a model that `is_as_trained`."""
    folded = (name for name in plan.choices if isinstance(model[name].read, Folded))
    tensors = {name: dithered(model[name], plan.choices[name]) for name in folded}
    scheme = folded_onto(model.provenance)
    if not tensors and any(choice.scheme.name == scheme for choice in plan.choices.values()):
        raise InputError(
            f"{model.name} has an adapter folded onto {scheme} weights, and rounding it would "
            "erase what that learnt. Quantize the adapter itself, which knows its base's levels."
        )
    return replace(model, tensors={**model, **tensors})


def check(model: Checkpoint, plan: Plan, options: Json) -> list[str]:
    """Refuses a plan that would erase a fine-tune, and warns of one that may harm it."""
    if (kind := trained_for(model.provenance)) and not is_as_trained(model, options):
        return [
            f"{model.name} was trained for {kind}. Only --type {kind}, with no calibration and no "
            "other option, stores the weights that were trained."
        ]
    if not (scheme := started_on(model.provenance)):
        return []
    sizes = Counter[str]()
    for name, choice in plan.choices.items():
        sizes[choice.scheme.name] += 0 if model[name].encoding else model[name].size
    if scheme != max(sizes, key=sizes.__getitem__):
        return []
    cause = f"{model.name} was fine-tuned from {scheme} weights, and rounding it to {scheme} again"
    remedy = "Train it with --quantize-aware TYPE, or choose a type with more bits."
    if scheme.startswith(_FINE):
        return [f"{cause} may lose some of what it learnt. {remedy}"]
    raise InputError(f"{cause} would erase most of what it learnt. {remedy}")
