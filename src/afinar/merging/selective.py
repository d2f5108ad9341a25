"""Methods that decide entry by entry whose value counts, each by a rule of its own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from afinar.checkpoint import Array, Reader
from afinar.checkpoint.jit import kernel, summing_kernel
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.selection import find_cuts
from afinar.errors import InputError
from afinar.merging.operands import Operands
from afinar.merging.sparsifiers import Thinning, ranked_band
from afinar.merging.task_vectors import add_elected


def sce(operands: Operands) -> Reader:
    """Select, calculate, erase (Wan et al., 2024).

    Keep the positions where the deltas vary most, weigh each model by its mean square there, and
    average the deltas that agree with the sign of their plain sum.
    """
    base, share = operands.origin, operands.shared["select_topk"]
    if share < 1 and len(operands.models) == 1:
        raise InputError("select_topk would keep nothing: a lone model's change has no variance.")
    variances = replace(base, read=lambda rows: _variance(operands.tiles(rows)[1]))

    @once
    def selection() -> Thinning:
        varied = sum(base.map_tiles(lambda rows: np.count_nonzero(variances.read(rows) > 0)))
        return ranked_band(variances, 0, int(varied * share))

    def selected(rows: slice) -> tuple[Array, list[Array]]:
        origin, deltas = operands.tiles(rows)
        if share < 1:
            mask = selection()(_variance(deltas), rows) > 0
            deltas = [delta * mask for delta in deltas]
        return origin, deltas

    @once
    def weights() -> Array:
        squares = base.map_tiles(lambda rows: [_square_sum(d.ravel()) for d in selected(rows)[1]])
        means = np.sum(squares, axis=0) / base.size
        return np.asarray(means / means.sum() if means.sum() >= 1e-6 else np.ones_like(means))

    votes = np.ones(len(operands.models))
    return lambda rows: add_elected(*selected(rows), votes, weights(), weights())


def nearswap(operands: Operands) -> Reader:
    """Move each entry toward the other model's, by at most `t`."""

    def read(rows: slice) -> Array:
        base, [delta] = operands.tiles(rows)
        return np.asarray(base + np.clip(delta, -operands.shared["t"], operands.shared["t"]))

    return read


def arcee_fusion(operands: Operands) -> Reader:
    """Take the other model's entries where |delta| times its row's divergence is an outlier."""
    base, [other], [delta] = operands.origin, operands.models, operands.deltas

    @once
    def divergences() -> Array:
        by_tile = base.map_tiles(lambda rows: _divergence(other.values(rows), base.values(rows)))
        return np.concatenate(by_tile).astype(np.float32)[:, None]

    @once
    def threshold() -> float:
        factors = divergences()
        importance = replace(base, read=lambda rows: delta.read(rows) * factors[rows])
        ranks = [base.size - int(quantile * (base.size - 1)) for quantile in (0.25, 0.5, 0.75)]
        low, median, high = (cut.magnitude for cut in find_cuts(importance, ranks))
        return median + 1.5 * (high - low)

    def read(rows: slice) -> Array:
        origin, values, bar = base.values(rows), other.values(rows), threshold()
        out = np.empty(origin.shape, np.result_type(origin, values))
        _fuse(origin, values, divergences()[rows, 0], np.float32(bar), out)
        return out

    return read


def ram(operands: Operands) -> Reader:
    """Average each entry over the models that changed it by more than `epsilon`.

    With `r` (ramplus_tl), what a model alone changed grows with the share that it has in common.
    """
    base, shared = operands.origin, operands.shared

    def flat(rows: slice) -> tuple[Array, Array, tuple[Array, ...]]:
        origin, deltas = operands.tiles(rows)
        changers = np.zeros(origin.size, np.float32)
        for delta in deltas:
            _count_changes(delta.ravel(), np.float32(shared["epsilon"]), changers)
        return origin, changers, tuple(delta.ravel() for delta in deltas)

    def overlaps(rows: slice) -> list[tuple[int, int]]:
        _, changers, deltas = flat(rows)
        return [_overlap(delta, np.float32(shared["epsilon"]), changers) for delta in deltas]

    @once
    def boosts() -> Array:
        if not shared.get("r"):
            return np.ones(len(operands.models), np.float32)
        common, alone = np.sum(base.map_tiles(overlaps), axis=0).T
        ratio = np.minimum(common / np.maximum(alone, 1), shared["alpha"])
        return np.asarray(1 + shared["r"] * ratio, np.float32)

    def read(rows: slice) -> Array:
        origin, changers, deltas = flat(rows)
        total = np.zeros_like(origin)
        for delta, boost in zip(deltas, boosts(), strict=True):
            _add_changes(delta, np.float32(shared["epsilon"]), changers, boost, total.ravel())
        total += origin
        return total

    return read


def _variance(deltas: Sequence[Array]) -> Array:
    """Up to a factor. Pairwise differences make it exactly zero where all the deltas are equal."""
    total = np.zeros_like(deltas[0])
    for index, first in enumerate(deltas):
        for second in deltas[:index]:
            _add_squared_difference(first.ravel(), second.ravel(), total.ravel())
    return total


def _divergence(first: Array, second: Array) -> Array:
    """KL(softmax(first) ‖ softmax(second)) of each row."""
    p, q = _softmax(first), _softmax(second)
    # Adding q − p, whose sum is zero, cancels the rounding of the softmaxes' own sums.
    return np.asarray(np.maximum((p * np.log(p / q) + (q - p)).sum(axis=1), 0))


def _softmax(values: Array) -> Array:
    weights: Array = np.exp(values - values.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    weights += 1e-8
    return weights


@kernel
def _add_squared_difference(first: Array, second: Array, total: Array) -> None:
    for i in range(total.size):
        total[i] += (first[i] - second[i]) * (first[i] - second[i])


@summing_kernel
def _square_sum(values: Array) -> float:
    total = 0.0
    for i in range(values.size):
        total += np.float64(values[i]) * np.float64(values[i])
    return total


@kernel
def _fuse(base: Array, other: Array, divergences: Array, bar: np.float32, out: Array) -> None:
    for row in range(len(base)):
        for i in range(base.shape[1]):
            old, new = base[row, i], other[row, i]
            out[row, i] = new if abs(new - old) * divergences[row] >= bar else old


@kernel
def _count_changes(delta: Array, epsilon: np.float32, changers: Array) -> None:
    for i in range(delta.size):
        changers[i] += np.float32(abs(delta[i]) > epsilon)


@kernel
def _overlap(delta: Array, epsilon: np.float32, changers: Array) -> tuple[int, int]:
    """How many of a model's changes others made too, and how many it made alone."""
    common = alone = 0
    for i in range(delta.size):
        common += (abs(delta[i]) > epsilon) & (changers[i] > 1)
        alone += (abs(delta[i]) > epsilon) & (changers[i] == 1)
    return common, alone


@kernel
def _add_changes(
    delta: Array, epsilon: np.float32, changers: Array, boost: np.float32, total: Array
) -> None:
    for i in range(delta.size):
        factor = boost if changers[i] <= 1 else np.float32(1) / changers[i]
        total[i] += factor * delta[i] if abs(delta[i]) > epsilon else np.float32(0)
