"""The task-vector family: sparsify each delta, weight it, elect a sign, sum, add to the base."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from afinar.checkpoint import Array, Reader, Tensor
from afinar.checkpoint.jit import inline, kernel
from afinar.checkpoint.scheduler import once
from afinar.merging.operands import Operands, Parameters, add_scaled, normalised
from afinar.merging.sparsifiers import Sparsifier, Thinning, at_random, norm_ratios

CHUNK = 1024  # the election's running sums for this many entries stay in the L1 cache


@dataclass(frozen=True)
class Terms:
    """All of a tensor's merge that does not depend on the weights or on lambda."""

    tiles: Callable[[slice], tuple[Array, list[Array]]]
    """Some rows of the base, and of each model's thinned delta."""
    gains: Callable[[], Array]
    """The factor that makes up for each model's thinning."""
    elect: bool = False
    thinned: bool = False


def combine(terms: Terms, weights: Array, shared: Parameters) -> Reader:
    scale, normalize = shared.get("lambda", 1.0), shared["normalize"]
    if normalize and not terms.elect and weights.any():
        weights = normalised(weights)

    def read(rows: slice) -> Array:
        base, tiles = terms.tiles(rows)
        factors = weights * terms.gains()
        if terms.elect:
            return add_elected(base, tiles, factors, factors, weights if normalize else None, scale)
        return _add_all(base, tiles, scale * factors)

    return read


def sparsified(operands: Operands, *, sparsify: Sparsifier | None, elect: bool) -> Terms:
    """As in mergekit, `rescale` restores each delta's L1 norm."""
    thinnings = _thinnings(operands, sparsify)

    @once
    def gains() -> Array:
        if operands.shared.get("rescale") and any(thinnings):
            return norm_ratios(operands, thinnings)
        return np.ones(len(thinnings))

    return Terms(partial(_thinned_tiles, operands, thinnings), gains, elect, any(thinnings))


def dare(operands: Operands) -> Terms:
    """DARE as its paper has it: survivors are divided by their chance."""
    thinnings = _thinnings(operands, at_random)
    gains = 1 / np.array([own["density"] or 1.0 for own in operands.own])
    return Terms(partial(_thinned_tiles, operands, thinnings), lambda: gains, False, any(thinnings))


def whole_models(operands: Operands) -> Terms:
    """A linear merge's terms: the models themselves, on a base of zeros."""

    def tiles(rows: slice) -> tuple[Array, list[Array]]:
        models = [model.values(rows) for model in operands.models]
        return np.zeros_like(models[0]), models

    return Terms(tiles, lambda: np.ones(len(operands.models)))


def _thinnings(operands: Operands, sparsify: Sparsifier | None) -> list[Thinning | None]:
    def thinning(index: int, delta: Tensor) -> Thinning | None:
        own = operands.own[index]
        if sparsify is None or own["density"] == 1:
            return None
        if own["density"] == 0:
            return lambda tile, rows: np.zeros_like(tile)
        return sparsify(delta, own, f"{operands.stream}/{index}")

    return [thinning(index, delta) for index, delta in enumerate(operands.deltas)]


def _thinned_tiles(
    operands: Operands, thinnings: Sequence[Thinning | None], rows: slice
) -> tuple[Array, list[Array]]:
    base, tiles = operands.tiles(rows)
    pairs = zip(tiles, thinnings, strict=True)
    return base, [thin(tile, rows) if thin else tile for tile, thin in pairs]


def _add_all(base: Array, deltas: Sequence[Array], factors: Array) -> Array:
    total = np.zeros_like(base)
    for delta, factor in zip(deltas, factors.astype(base.dtype), strict=True):
        add_scaled(total.ravel(), factor, delta.ravel())
    total += base  # last, so that small deltas add up before they meet a large value
    return total


def add_elected(
    base: Array,
    deltas: Sequence[Array],
    votes: Array,
    factors: Array,
    shares: Array | None,
    scale: float = 1.0,
) -> Array:
    """base + scale·Σ factor·delta / Σ share, over the deltas that agree with the elected sign.

    That is the sign of Σ vote·delta, with zero as positive. With no shares, nothing is divided.
    """
    out = np.empty_like(base)
    table = np.array([votes, scale * factors, 0 * votes if shares is None else shares], base.dtype)
    _add_elected(base.ravel(), tuple(delta.ravel() for delta in deltas), table, out.ravel())
    return out


@inline
def agrees(vote: np.float32, tally: np.float32) -> bool:
    return bool((vote if tally >= 0 else -vote) > 0)  # a choice of values, which needs no branch


@inline
def elect(deltas: tuple[Array, ...], start: int, size: int, table: Array, out: Array) -> None:
    """For `size` entries from `start`, into the rows of `out`: the tally of the votes; then, over
    the deltas that agree with it, Σ factor·delta and Σ share.

    `table` has a column for each model: its vote, its factor and its share.
    """
    zero, tally, sums, shares = np.float32(0), out[0], out[1], out[2]
    for i in range(size):
        tally[i] = sums[i] = shares[i] = zero
    for model in range(len(deltas)):
        delta, vote = deltas[model][start:], table[0, model]
        for i in range(size):
            tally[i] += vote * delta[i]
    for model in range(len(deltas)):
        delta = deltas[model][start:]
        vote, factor, share = table[0, model], table[1, model], table[2, model]
        for i in range(size):
            counts, term = agrees(vote * delta[i], tally[i]), factor * delta[i]
            sums[i] += term if counts else zero
            shares[i] += share if counts else zero


@kernel
def _add_elected(base: Array, deltas: tuple[Array, ...], table: Array, out: Array) -> None:
    one, scratch = np.float32(1), np.empty((3, CHUNK), out.dtype)
    sums, shares = scratch[1], scratch[2]
    for start in range(0, out.size, CHUNK):
        size = min(CHUNK, out.size - start)
        elect(deltas, start, size, table, scratch)
        origin, target = base[start:], out[start:]
        for i in range(size):
            target[i] = origin[i] + sums[i] / (shares[i] if shares[i] != 0 else one)
