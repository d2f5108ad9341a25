"""The task-vector family: sparsify each delta, weight it, elect a sign, sum, add to the base."""

from collections.abc import Sequence

import numpy as np

from afinar.checkpoint import Array, Reader, Tensor
from afinar.checkpoint.jit import kernel
from afinar.merging.operands import Operands, add_scaled
from afinar.merging.sparsifiers import Sparsifier

_CHUNK = 1024  # the election's running sums for this many entries stay in the L1 cache


def merge(operands: Operands, *, sparsify: Sparsifier, elect: bool) -> Reader:
    deltas = [
        sparsify(delta, own, f"{operands.stream}/{index}") if own.get("density", 0) < 1 else delta
        for index, (delta, own) in enumerate(zip(operands.deltas, operands.own, strict=True))
    ]
    weights, gain = operands.weights, operands.shared["lambda"]
    normalize = operands.shared["normalize"]
    if elect:
        return lambda rows: elected_sum(operands.origin, deltas, rows, weights, gain, normalize)
    factors = gain * weights / (weights.sum() if normalize else 1)

    def read(rows: slice) -> Array:
        tiles = [delta.read(rows) for delta in deltas]
        total = np.zeros(tiles[0].shape, np.result_type(*tiles))
        for tile, factor in zip(tiles, factors.astype(total.dtype), strict=True):
            add_scaled(total.ravel(), factor, tile.ravel())
        total += operands.origin.values(rows)  # last, so that small deltas add up unrounded
        return total

    return read


def elected_sum(
    base: Tensor, deltas: Sequence[Tensor], rows: slice, weights: Array, gain: float, average: bool
) -> Array:
    """The base plus the weighted deltas that agree with the sign of their weighted sum."""
    tiles = [delta.read(rows) for delta in deltas]
    precision = np.result_type(*tiles)
    out = base.values(rows).astype(precision)
    flat = tuple(tile.astype(precision, copy=False).ravel() for tile in tiles)
    _add_elected(flat, weights.astype(precision), precision.type(gain), average, out.ravel())
    return out


@kernel
def _add_elected(
    deltas: tuple[Array, ...], weights: Array, gain: float, average: bool, out: Array
) -> None:
    zero, one = np.float32(0), np.float32(1)
    votes, sums, shares = np.empty((3, _CHUNK), out.dtype)
    for start in range(0, out.size, _CHUNK):
        size = min(_CHUNK, out.size - start)
        votes[:] = sums[:] = shares[:] = zero
        for model in range(len(deltas)):
            delta, weight = deltas[model][start:], weights[model]
            for i in range(size):
                votes[i] += weight * delta[i]
        for model in range(len(deltas)):
            delta, weight = deltas[model][start:], weights[model]
            for i in range(size):
                term = weight * delta[i]
                agrees = term > 0 if votes[i] >= 0 else term < 0
                sums[i] += term if agrees else zero
                shares[i] += weight if agrees else zero
        target = out[start:]
        for i in range(size):
            target[i] += gain * sums[i] / (shares[i] if average and shares[i] != 0 else one)
