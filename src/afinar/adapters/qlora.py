"""The NF4 base that a QLoRA adapter is trained on, and that it is later folded onto."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.checkpoint.layers import is_conv1d
from afinar.checkpoint.names import match_prefix
from afinar.codecs import nf4, schemes
from afinar.errors import InputError, refuse_any

RECORD = "quantized_base"
"""The key in an adapter's provenance."""

_SCHEME = nf4.Nf4()


def record(names: Iterable[str]) -> Json:
    return {"scheme": _SCHEME.name, "tensors": list(names)}


def quantized_base(adapter: Checkpoint) -> Json:
    """A stored adapter's record; empty if its base was not quantized."""
    return adapter.provenance.get("made", {}).get(RECORD) or {}


def quantized(base: Checkpoint, how: Json) -> Checkpoint:
    """`base` with the tensors of a `record` in NF4, each encoded when it is read."""
    match how:
        case {"scheme": str(name), "tensors": list(names)} if scheme := nf4.Nf4.named(name):
            names = [str(name) for name in names]
        case _:
            raise InputError(f"The adapter's record of its {RECORD} is not one that afinar knows.")
    renamed = match_prefix(names, base)
    names = [renamed.get(name, name) for name in names]
    refuse_any(
        [name for name in names if name not in base or len(base[name].shape) != 2],
        f"The adapter was trained with these matrices in NF4, and {base.name} lacks them",
    )
    encoded = {name: _encoded(base[name], scheme, is_conv1d(name, base.config)) for name in names}
    return replace(base, tensors={**base, **encoded})


def as_trained_on(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """`base` with the rounding that the adapter learnt to live with, as plain floats."""
    if not (how := quantized_base(adapter)):
        return base
    is_stacked = base.provenance.get("operation") == "fold"
    if is_stacked and _count_folds(base.provenance) > _count_folds(adapter.provenance):
        if _rounding_in(base.provenance) == how:
            return base
        raise InputError(
            f"{adapter.name} was trained on NF4 weights, and rounding {base.name} to those would "
            f"erase most of what is already folded into it. Put {adapter.name} first, or fold "
            "with afinar convert --original-base."
        )
    rounded = quantized(base, how)
    tensors = {name: t if t is base[name] else t.astype(t.dtype) for name, t in rounded.items()}
    return replace(base, tensors=tensors)


def rounding_warnings(base: Checkpoint, models: Sequence[Checkpoint]) -> list[str]:
    """For an operation that subtracts `base` from each model."""
    if _rounding_in(base.provenance) or any(nf4.Nf4.named(t.stored_as) for t in base.values()):
        return []
    return [
        f"{model.name} was folded onto NF4 weights, so its difference from {base.name} includes "
        "their rounding, which is usually far larger than what it learnt. Fold it first with "
        "afinar convert --original-base."
        for model in models
        if _rounding_in(model.provenance)
    ]


def _rounding_in(origin: Json) -> Json:
    """The record by which the adapters that were just folded into a model have rounded it."""
    if origin.get("operation") != "fold":
        return {}
    base, adapter = origin["inputs"]
    own = not origin["options"].get("original_base") and adapter.get("made", {}).get(RECORD)
    return own or _rounding_in(base)


def _count_folds(origin: object) -> int:
    """How many adapters went into a provenance's whole history."""
    if not isinstance(origin, dict):
        return 0
    earlier = [origin.get("made"), *origin.get("inputs", ())]
    return (origin.get("operation") == "fold") + sum(map(_count_folds, earlier))


def _encoded(tensor: Tensor, scheme: nf4.Nf4, across: bool) -> Tensor:
    if tensor.stored_as == scheme.name:
        return tensor
    return schemes.encode(tensor, scheme, across=across)
