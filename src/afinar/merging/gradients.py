"""From a loss's gradient by a merged tensor, its gradient by the merge's weights and lambda.

An entry of the result is base + lambda·m, with m = Σ wᵢtᵢ / s over the terms tᵢ that take part, and
s = Σ wᵢ over the same ones if the merge normalises, else 1. Its derivative by lambda is m, and by
wᵢ it is lambda·(tᵢ − m) / s, without the m if s is 1. An election changes only in jumps, so it is
held fixed.
"""

import numpy as np

from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.jit import summing_kernel
from afinar.merging.operands import Parameters
from afinar.merging.task_vectors import CHUNK, Terms, agrees, elect


def gradient(terms: Terms, weights: Array, shared: Parameters, upstream: Tensor) -> Array:
    """By each weight, then by lambda. The terms are streamed, as they are in the merge."""
    gains = terms.gains()
    if not terms.elect:

        def products(rows: slice) -> list[float]:
            return [_dot(upstream.read(rows).ravel(), t.ravel()) for t in terms.tiles(rows)[1]]

        return from_products(gains * np.sum(upstream.map_tiles(products), axis=0), weights, shared)

    votes = weights * gains
    table = np.array([votes, votes, weights * shared["normalize"], gains], np.float32)

    def of_tile(rows: slice) -> Array:
        deltas, sums = terms.tiles(rows)[1], np.zeros(len(weights) + 1)
        flat = tuple(delta.ravel() for delta in deltas)
        _elected_gradient(upstream.read(rows).ravel(), flat, table, shared["normalize"], sums)
        return sums

    sums: Array = np.sum(upstream.map_tiles(of_tile), axis=0)
    sums[:-1] *= shared["lambda"]
    return sums


def from_products(products: Array, weights: Array, shared: Parameters) -> Array:
    """The same, where every term always takes part, from each one's product with the upstream."""
    total = weights.sum() if shared["normalize"] else 1.0
    mean = weights @ products / total
    by_weights = shared.get("lambda", 1.0) * (products - mean * shared["normalize"]) / total
    return np.append(by_weights, mean)


@summing_kernel
def _dot(first: Array, second: Array) -> float:
    """In float64: a linear merge's gradient is a small difference between such sums."""
    total = 0.0
    for i in range(first.size):
        total += np.float64(first[i]) * np.float64(second[i])
    return total


@summing_kernel
def _elected_gradient(
    upstream: Array, deltas: tuple[Array, ...], table: Array, normalize: bool, out: Array
) -> None:
    """`table` is `elect`'s, with a further row for each model's gain."""
    zero, one, centring = np.float32(0), np.float32(1), np.float32(normalize)
    scratch = np.empty((4, CHUNK), np.float32)
    tally, means, shares, pulls = scratch[0], scratch[1], scratch[2], scratch[3]
    for start in range(0, upstream.size, CHUNK):
        size, slope = min(CHUNK, upstream.size - start), upstream[start:]
        elect(deltas, start, size, table, scratch)
        total = zero
        for i in range(size):
            inverse = one / (shares[i] if shares[i] != 0 else one)
            means[i] *= inverse
            pulls[i] = slope[i] * inverse
            total += slope[i] * means[i]
        out[-1] += total
        for model in range(len(deltas)):
            delta, vote, gain, total = deltas[model][start:], table[0, model], table[3, model], zero
            for i in range(size):
                counts = agrees(vote * delta[i], tally[i])
                total += pulls[i] * (gain * delta[i] - centring * means[i]) if counts else zero
            out[model] += total
