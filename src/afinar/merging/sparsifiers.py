"""Ways to thin out a model's change from the base."""

from collections.abc import Callable

import numpy as np

from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.dtypes import bits_of
from afinar.checkpoint.jit import kernel, summing_kernel
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.selection import find_cuts, keep_between
from afinar.merging.operands import Parameters
from afinar.merging.randomness import drop

Thinning = Callable[[Array, slice], Array]
"""Takes a tile of the delta and its rows, and returns the entries that survive."""

Sparsifier = Callable[[Tensor, Parameters, str], Thinning]
"""Takes a delta, its model's parameters, and the name of its stream of random numbers."""


def largest(delta: Tensor, parameters: Parameters, stream: str) -> Thinning:
    """TIES (Yadav et al., 2023): exactly max(1, ⌊density·n⌋) entries survive."""
    return ranked_band(delta, 0, max(1, int(parameters["density"] * delta.size)))


def band(delta: Tensor, parameters: Parameters, stream: str) -> Thinning:
    """Breadcrumbs (Davari and Belilovsky, 2023): skip the largest `gamma`, keep the next ones."""
    kept = int(parameters["density"] * delta.size)
    return ranked_band(delta, min(int(parameters["gamma"] * delta.size), delta.size - kept), kept)


def at_random(delta: Tensor, parameters: Parameters, stream: str) -> Thinning:
    """DARE (Yu et al., 2023): each entry survives with the same chance."""
    return lambda tile, rows: drop(tile, rows.start * delta.width, stream, parameters["density"])


def by_rank(delta: Tensor, parameters: Parameters, stream: str) -> Thinning:
    """DELLA (Deep et al., 2024): the chance rises with an entry's rank in its row."""
    density, spread = parameters["density"], parameters["epsilon"] * (delta.width > 1)
    ladder = np.linspace(density - spread, density + spread, delta.width, dtype=np.float32)

    def thin(tile: Array, rows: slice) -> Array:
        order, chances = np.empty(tile.shape, np.int64), np.empty(tile.shape, np.float32)
        _rank_keys(tile, order)
        order.sort(axis=1)  # several times faster than an argsort, and stable
        _assign_by_rank(order, ladder, chances)
        return drop(tile, rows.start * delta.width, stream, chances)

    return thin


def ranked_band(scores: Tensor, skipped: int, kept: int) -> Thinning:
    cuts = once(lambda: find_cuts(scores, [skipped, skipped + kept]))
    return lambda tile, rows: keep_between(tile, rows.start * scores.width, *cuts())


def norm_ratio(delta: Tensor, thin: Thinning) -> float:
    """The factor that restores a thinned delta's L1 norm."""

    def norms(rows: slice) -> tuple[float, float]:
        tile = delta.read(rows)
        return _sum_of_magnitudes(tile.ravel()), _sum_of_magnitudes(thin(tile, rows).ravel())

    before, after = np.sum(delta.map_tiles(norms), axis=0)
    return float(before / after) if after else 1.0


@summing_kernel
def _sum_of_magnitudes(values: Array) -> float:
    total = 0.0
    for i in range(values.size):
        total += abs(values[i])
    return total


@kernel
def _rank_keys(values: Array, keys: Array) -> None:
    """Each entry's magnitude above its column, so that sorting the keys ranks the columns."""
    for row in range(len(values)):
        for i in range(values.shape[1]):
            keys[row, i] = np.int64(bits_of(values[row, i]) & 0x7FFFFFFF) << 32 | i


@kernel
def _assign_by_rank(sorted_keys: Array, ladder: Array, out: Array) -> None:
    for row in range(len(out)):
        for rank in range(ladder.size):
            out[row, np.uint32(sorted_keys[row, rank])] = ladder[rank]
