"""Ways to thin out a model's change from the base."""

from collections.abc import Callable, Sequence

import numpy as np

from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.dtypes import bits_of
from afinar.checkpoint.jit import inline, kernel, summing_kernel
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.selection import find_cuts, keep_between
from afinar.merging.operands import Operands, Parameters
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
        chances = np.empty(tile.shape, np.float32)
        _assign_by_rank(tile, ladder, chances)
        return drop(tile, rows.start * delta.width, stream, chances)

    return thin


def ranked_band(scores: Tensor, skipped: int, kept: int) -> Thinning:
    cuts = once(lambda: find_cuts(scores, [skipped, skipped + kept]))
    return lambda tile, rows: keep_between(tile, rows.start * scores.width, *cuts())


def norm_ratios(operands: Operands, thinnings: Sequence[Thinning | None]) -> Array:
    """For each delta, the factor that restores its L1 norm. One pass serves all."""

    def norms(rows: slice) -> list[tuple[float, float]]:
        pairs = zip(operands.tiles(rows)[1], thinnings, strict=True)
        return [_norms(t.ravel(), thin(t, rows).ravel()) if thin else (0, 0) for t, thin in pairs]

    totals = np.sum(operands.origin.map_tiles(norms), axis=0)
    return np.array([before / after if after else 1.0 for before, after in totals])


@summing_kernel
def _norms(whole: Array, thinned: Array) -> tuple[float, float]:
    before = after = 0.0
    for i in range(whole.size):
        before += abs(whole[i])
        after += abs(thinned[i])
    return before, after


@kernel
def _assign_by_rank(values: Array, ladder: Array, out: Array) -> None:
    """A radix sort of each row by magnitude, in which equals keep their order.

    NumPy's sort is no faster, and takes two to four times as long with AMD's AVX-512.
    """
    keys, spare = np.empty(ladder.size, np.uint64), np.empty(ladder.size, np.uint64)
    places = np.empty((4, 256), np.uint32)
    for row in range(len(values)):
        places[:] = 0
        for i in range(keys.size):  # the bits without the sign, above the column
            keys[i] = np.uint64(bits_of(values[row, i])) << np.uint64(33) | np.uint64(i)
            for byte in range(4):
                places[byte, _digit(keys[i], byte)] += np.uint32(1)
        for byte in range(4):
            if places[byte].max() < keys.size:  # or all have the same digit
                _sort_by_digit(keys, byte, places[byte], spare)
                keys, spare = spare, keys
        for rank in range(keys.size):
            out[row, np.uint32(keys[rank])] = ladder[rank]


@inline
def _digit(key: np.uint64, byte: int) -> np.uint8:
    return np.uint8(key >> np.uint64(32 + 8 * byte))


@inline
def _sort_by_digit(keys: Array, byte: int, places: Array, out: Array) -> None:
    """`places` comes with each digit's count."""
    start = np.uint32(0)
    for digit in range(256):
        places[digit], start = start, np.uint32(start + places[digit])
    for key in keys:
        place = places[_digit(key, byte)]
        out[place], places[_digit(key, byte)] = key, place + np.uint32(1)
