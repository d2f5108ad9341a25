"""What a fine-tune has to do with rounding, as its provenance tells.

One that was trained for a type has learnt that type's rounding. One that was only trained on
quantized weights lies a little off their levels, and rounding to the same type puts it back.
"""

from collections import Counter
from collections.abc import Iterable

from afinar.checkpoint import Json, Tensor

TRAINED_FOR = "quantize_aware"
"""The key of that type, in the provenance of an adapter or a trained model."""

STARTED_ON = "started_on"
"""The key of the quantized weights' scheme, there or in a fold's options."""


def trained_for(origin: object) -> str | None:
    match origin:
        case {"operation": "train", "quantize_aware": str(kind)}:
            return kind
        case {"operation": "fold", "inputs": [_, last]} | {"made": last}:
            return trained_for(last)
    return None


def started_on(origin: object) -> str | None:
    match origin:
        case {"operation": "fold" | "train"} if trained_for(origin):
            return None
        case {"started_on": str(scheme)} | {"options": {"started_on": str(scheme)}}:
            return scheme
        case {"operation": "fold" | "train" | "convert", "inputs": [base, *_]} | {"made": base}:
            return started_on(base)
    return None


def folded_onto(origin: object) -> str | None:
    """The scheme of the weights that the last adapter went onto, whatever it was trained for."""
    match origin:
        case {"operation": "fold", "options": {"started_on": str(scheme)}}:
            return scheme
        case {"made": made}:
            return folded_onto(made)
    return None


def start_record(changed: Iterable[Tensor]) -> Json:
    """For a fine-tune of these tensors. It is empty unless most of their values are quantized."""
    sizes = Counter[str]()
    for tensor in changed:
        sizes[tensor.stored_as if tensor.encoding else ""] += tensor.size
    scheme = max(sizes, key=sizes.__getitem__, default="")
    return {STARTED_ON: scheme} if scheme else {}
