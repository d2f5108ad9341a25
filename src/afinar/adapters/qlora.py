"""The NF4 base that a QLoRA adapter is trained on, and that it is later folded onto."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from afinar.adapters.record import read_record
from afinar.checkpoint import Array, Checkpoint, Json, Tensor
from afinar.checkpoint.experts import stacked_tensors
from afinar.checkpoint.layers import is_conv1d
from afinar.checkpoint.names import match_prefix
from afinar.codecs import nf4, schemes, stacks
from afinar.errors import InputError, refuse_any

RECORD = "quantized_base"
"""The key in an adapter's provenance."""

ONTO_NF4 = "onto_nf4"
"""The key in a fold's options."""

_SCHEME = nf4.Nf4()


def record(names: Iterable[str]) -> Json:
    return {"scheme": _SCHEME.name, "tensors": list(names)}


def quantized_base(adapter: Checkpoint) -> Json:
    """A stored adapter's record; empty if its base was not quantized."""
    return read_record(adapter).quantized_base


def quantized(base: Checkpoint, how: Json) -> Checkpoint:
    """`base` with the tensors of a `record` in NF4, each encoded when it is read."""
    match how:
        case {"scheme": str(name), "tensors": list(names)} if scheme := nf4.Nf4.named(name):
            names = [str(name) for name in names]
        case _:
            raise InputError(f"The adapter's record of its {RECORD} is not one that afinar knows.")
    renamed = match_prefix(names, base)
    names = [renamed.get(name, name) for name in names]
    known, stacked = {n for n in base if len(base[n].shape) == 2}, stacked_tensors(base)
    refuse_any(
        [name for name in names if name not in known and name not in stacked],
        f"The adapter was trained with these matrices in NF4, and {base.name} lacks them",
    )

    def encoded(name: str) -> Tensor:
        if not (stack := stacked.get(name)):
            return _encoded(base[name], scheme, is_conv1d(name, base.config))
        matrices = stacks.split(base[name], stack.count)
        return stacks.stacked([_encoded(matrix, scheme, stack.transposed) for matrix in matrices])

    return replace(base, tensors={**base, **{name: encoded(name) for name in names}})


def as_trained_on(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """`base` with the rounding that the adapter learnt to live with, as plain floats."""
    if not (how := quantized_base(adapter)) or _lies_on_nf4(base.provenance):
        return base
    is_stacked = base.provenance.get("operation") == "fold"
    if is_stacked and _count_folds(base.provenance) > _count_folds(adapter.provenance):
        raise InputError(
            f"{adapter.name} was trained on its own base's NF4 weights, and {base.name} would "
            f"round to others. Put {adapter.name} first, or fold with afinar convert "
            "--original-base."
        )
    rounded = quantized(base, how)
    tensors = {name: t if t is base[name] else _as_floats(t) for name, t in rounded.items()}
    return replace(base, tensors=tensors)


@dataclass(frozen=True)
class Decoded:
    """The reader of a tensor that is written as floats, and that can still be run in NF4."""

    encoded: Tensor

    def __call__(self, rows: slice) -> Array:
        return self.encoded.read(rows)


def _as_floats(encoded: Tensor) -> Tensor:
    return replace(encoded, read=Decoded(encoded), encoding=None) if encoded.encoding else encoded


def holds_nf4(model: Checkpoint) -> bool:
    return any(nf4.Nf4.named(tensor.stored_as) for tensor in model.values())


def check_can_round(model: Checkpoint, remedy: str) -> None:
    """Before `model` is quantized to NF4.

    A small change to ordinary weights survives on average, by tipping some over to the next level.
    Weights that started on the levels all fall back to them, and a merge with the unrounded base
    or its other fine-tunes does not move them far enough.
    """
    if _lies_on_nf4(model.provenance, any):
        raise InputError(
            f"{model.name} has an adapter folded onto NF4 weights, and rounding it to NF4 again "
            f"would erase most of what that adapter learnt. {remedy}"
        )


def rounding_warnings(base: Checkpoint, models: Sequence[Checkpoint]) -> list[str]:
    """For an operation that subtracts `base` from each model."""
    is_rounded = _lies_on_nf4(base.provenance) or holds_nf4(base)
    warnings = []
    for model in models:
        if _lies_on_nf4(model.provenance):
            cause = None if is_rounded else f"{model.name} was folded onto NF4 weights"
            remedy = "Fold it first with afinar convert --original-base."
        else:
            encoded = [m.name for m in (model, base) if any(t.encoding for t in m.values())]
            is_shared = _is_folded_onto(model.provenance, base.provenance)
            cause = f"{encoded[0]} is quantized" if encoded and not is_shared else None
            remedy = "Use the unquantized weights if you have them."
        if cause:
            warnings.append(
                f"{cause}, so the difference between {model.name} and {base.name} includes that "
                f"rounding, which can be far larger than what was learnt. {remedy}"
            )
    return warnings


def _lies_on_nf4(origin: object, of_inputs: Callable[[Iterable[bool]], bool] = all) -> bool:
    """Whether a provenance is that of NF4 weights with adapters folded in, stored since or not.

    `of_inputs` says how many of a merge's inputs must be: all, or any.
    """
    match origin:
        case {"operation": "fold", "options": dict(options), "inputs": [base, _]}:
            return ONTO_NF4 in options or _lies_on_nf4(base, of_inputs)
        case {"operation": "convert" | "merge" | "prune", "inputs": [_, *_] as inputs}:
            return of_inputs(_lies_on_nf4(each, of_inputs) for each in inputs)
        case {"made": made}:
            return _lies_on_nf4(made, of_inputs)
    return False


def _is_folded_onto(origin: Json, base: Json) -> bool:
    under = origin["inputs"][0] if origin.get("operation") == "fold" else None
    return under is not None and (under == base or _is_folded_onto(under, base))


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
