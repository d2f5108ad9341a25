"""Ways to thin out a model's change from the base. Each maps a lazy delta to a lazy delta."""

from collections.abc import Callable
from dataclasses import replace

from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.selection import find_cuts, keep_between
from afinar.merging.operands import Parameters

Sparsifier = Callable[[Tensor, Parameters, str], Tensor]
"""Takes a delta, its model's parameters, and the name of its stream of random numbers."""


def keep_all(delta: Tensor, parameters: Parameters, stream: str) -> Tensor:
    return delta


def keep_largest(delta: Tensor, parameters: Parameters, stream: str) -> Tensor:
    """TIES (Yadav et al., 2023): exactly max(1, ⌊density·n⌋) entries survive."""
    return _keep_band(delta, 0, max(1, int(parameters["density"] * delta.size)))


def _keep_band(delta: Tensor, skipped: int, kept: int) -> Tensor:
    cuts = once(lambda: find_cuts(delta, [skipped, skipped + kept]))

    def read(rows: slice) -> Array:
        upper, lower = cuts()
        return keep_between(delta.read(rows), rows.start * delta.width, upper, lower)

    return replace(delta, read=read)
