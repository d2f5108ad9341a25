"""How much of a fine-tune's change an adapter holds, and what it leaves out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from afinar.checkpoint.names import split_layer
from afinar.extraction.changes import Change
from afinar.printing import Written


@dataclass(frozen=True)
class ExtractedTensor:
    name: str
    held_as: Literal["lora", "whole"] | None
    energy: float | None
    """The sum of its squared changes. None if the base has no tensor to subtract."""
    energy_kept: float
    """The share of that which the adapter holds."""


@dataclass(frozen=True)
class ExtractReport(Written):
    output: str
    dry_run: bool
    rank: int
    parameters: int
    size_bytes: int
    """A dry run reads no weights: it counts every linear layer as changed, and nothing else."""
    energy_kept: float | None
    """Over all the tensors that changed."""
    tensors: list[ExtractedTensor]
    not_carried: list[str]
    """What differs from the base and is not in the adapter, in words."""
    seconds: float
    warnings: list[str]


def outcomes(changes: Mapping[str, Change], whole: Collection[str]) -> list[ExtractedTensor]:
    def outcome(name: str, change: Change) -> ExtractedTensor:
        if change.factors and change.energy:
            share = min(change.factors.energy / change.energy, 1.0)
            return ExtractedTensor(name, "lora", change.energy, share)
        held_as: Literal["whole"] | None = "whole" if name in whole else None
        return ExtractedTensor(name, held_as, change.energy, float(name in whole))

    return [outcome(name, change) for name, change in changes.items()]


def left_out(tensors: list[ExtractedTensor], total: float) -> list[str]:
    """A line for each kind of tensor."""
    kinds: dict[str, list[ExtractedTensor]] = {}
    for tensor in tensors:
        if tensor.held_as is None:
            part = split_layer(tensor.name)
            kinds.setdefault(f"{part[0]}*{part[2]}" if part else tensor.name, []).append(tensor)
    lines = []
    for kind, alike in kinds.items():
        which = f"{kind} ({len(alike)} tensors)" if len(alike) > 1 else alike[0].name
        share = 100 * sum(tensor.energy or 0 for tensor in alike) / total
        how = f"{share:.2g}% of the change" if share else "new, resized or not floats"
        lines.append(f"{which}: {how}")
    return lines
