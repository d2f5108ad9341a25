"""Searching for the scale and offset that give each run of 16 or 32 values the least error.

A value decodes as scale * code + offset. The search tries several ways of laying the codes over a
run, solves each for its best scale and offset by weighted least squares, and keeps the winner.

Runs lie across vector lanes: arrays are [batch, position in the run, lane], so that every step is
elementwise and no sum crosses lanes. The arithmetic is strict, so every machine finds the same.
"""

from typing import NamedTuple

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline, kernel
from afinar.codecs.ggml_tables import SIZE
from afinar.codecs.runs import clamped, pick

LANES = 64  # a batch's values and weights then fill half of a 32 kB cache
_UNROLLED = 8
_ZERO, _ONE = np.float32(0), np.float32(1)
_TINY = np.float32(1e-30)


class Lanes(NamedTuple):
    """Runs laid out for the search. The last batch is padded with copies of the last run."""

    values: Array
    weights: Array
    """How much each value's squared error counts."""
    runs: int


class Codes(NamedTuple):
    """The codes that a type has, and what it allows an offset to be."""

    least: np.float32
    greatest: np.float32
    has_offset: bool
    greatest_offset: np.float32
    levels: Array | None = None
    """If they are not evenly spaced: a row of them, least first, and one of where each begins."""


def lay_out(values: Array, length: int, importance: Array | None, has_offset: bool) -> Lanes:
    """`values` is a matrix, and `importance` has a number for each of its columns."""
    laid = across_lanes(values.reshape(-1, length))
    weights = np.empty_like(laid)
    _weigh(laid, weights)
    if importance is not None:
        shares = _relative(importance, length, has_offset)
        weights *= across_lanes(np.tile(shares, (len(values), 1)))
    return Lanes(laid, weights, values.size // length)


def fit(lanes: Lanes, codes: Codes, trials: Array) -> tuple[Array, Array]:
    """Each run's best scale and offset, as real numbers.

    A trial is a pair: the codes, not necessarily whole, at which it puts a run's least and
    greatest value. Without an offset, the first places the value of largest magnitude.
    """
    best = np.empty((len(lanes.values), 3, LANES), np.float32)
    _fit(lanes.values, lanes.weights, codes, trials, best)
    return best[:, 0].ravel()[: lanes.runs], best[:, 1].ravel()[: lanes.runs]


def round_multipliers(
    lanes: Lanes, codes: Codes, wanted: Array, units: Array, counts: range
) -> Array:
    """Round each run's scale and offset to a count of its units, in the directions that hurt least.

    `wanted`, `units` and the result are [2, run]: a row for scales, then one for offsets.
    """
    padded = np.zeros((3, 2, len(lanes.values), LANES), np.float32)
    by_run = padded.reshape(3, 2, -1)[:, :, : lanes.runs]
    by_run[0], by_run[1] = wanted, units
    bounds = np.float32(counts[0]), np.float32(counts[-1])
    _round_multipliers(lanes.values, lanes.weights, codes, bounds, *padded)
    return np.asarray(by_run[2])


def across_lanes(runs: Array) -> Array:
    laid = np.empty((-(-len(runs) // LANES), runs.shape[1], LANES), np.float32)
    _transpose(runs, laid)
    return laid


def _relative(importance: Array, length: int, has_offset: bool) -> Array:
    """Importance as a share of the greatest in its run, since each run is fitted alone."""
    runs = importance.reshape(-1, length) + _TINY
    # Float32 sums cannot tell fits apart if one value has nearly all the weight, and solving for
    # an offset cancels more of their digits.
    least = np.float32(1e-4 if has_offset else 1e-6)
    floored: Array = np.maximum(runs / runs.max(axis=1, keepdims=True), least)
    return floored


@inline
def _inverse(scale: np.float32) -> np.float32:
    return _ONE / scale if abs(scale) > _TINY else _ZERO


@inline
def _nearest_code(position: np.float32, codes: Codes) -> np.float32:
    return _nearest(position, codes.least, codes.greatest, codes.levels)


@inline
def _nearest(
    position: np.float32,
    least: np.float32,
    greatest: np.float32,
    levels: Array | None,
) -> np.float32:
    """Numba compiles only the branch that the type of `levels` leaves open."""
    if levels is None:
        return np.float32(np.rint(clamped(position, least, greatest)))
    level = least
    for index in range(1, SIZE):
        above, threshold = levels[0, index], levels[1, index]
        level = above if position > threshold else level
    return level


@inline
def _unrolled(levels: Array | None) -> int:
    """How many values a lane takes at a time. LLVM vectorises the lanes only if that unrolls."""
    return _UNROLLED if levels is None else 1


@kernel
def _transpose(runs: Array, laid: Array) -> None:
    for batch in range(len(laid)):
        for lane in range(LANES):
            run = runs[min(batch * LANES + lane, len(runs) - 1)]
            for i in range(run.size):
                laid[batch, i, lane] = run[i]


@kernel
def _weigh(values: Array, weights: Array) -> None:
    """1 + |value| / (the run's root mean square): a model misses its large weights most."""
    length = values.shape[1]
    spread = np.empty(LANES, np.float32)
    for batch in range(len(values)):
        x, w = values[batch], weights[batch]
        for lane in range(LANES):
            spread[lane] = 0
        for i in range(length):
            for lane in range(LANES):
                spread[lane] += x[i, lane] * x[i, lane]
        for lane in range(LANES):
            spread[lane] = _inverse(np.sqrt(spread[lane] / np.float32(length)))
        for i in range(length):
            for lane in range(LANES):
                w[i, lane] = _ONE + abs(x[i, lane]) * spread[lane]


@kernel
def _fit(values: Array, weights: Array, codes: Codes, trials: Array, found: Array) -> None:
    length = values.shape[1]
    work = np.empty((9, LANES), np.float32)
    low, high, sum_w, sum_wx = work[0], work[1], work[2], work[3]
    slope, intercept = work[4], work[5]  # a value's code is slope * value + intercept, rounded
    sum_wq, sum_wqq, sum_wqx = work[6], work[7], work[8]
    for batch in range(len(values)):
        x, w = values[batch], weights[batch]
        best_scale, best_offset, best_error = found[batch, 0], found[batch, 1], found[batch, 2]
        for lane in range(LANES):
            low[lane], high[lane] = codes.greatest_offset, -np.inf
            sum_w[lane] = sum_wx[lane] = 0
        for start in range(0, length, _UNROLLED):
            xs, ws = x[start:], w[start:]
            for lane in range(LANES):
                least, greatest, total, wx = low[lane], high[lane], sum_w[lane], sum_wx[lane]
                for i in range(_UNROLLED):
                    value = xs[i, lane]
                    least = value if value < least else least
                    greatest = value if value > greatest else greatest
                    total += ws[i, lane]
                    wx += ws[i, lane] * value
                low[lane], high[lane], sum_w[lane], sum_wx[lane] = least, greatest, total, wx
        for lane in range(LANES):
            if not codes.has_offset:  # the range then runs from the extreme value to zero
                low[lane], high[lane] = (high[lane] if high[lane] > -low[lane] else low[lane]), 0
            best_scale[lane] = (high[lane] - low[lane]) / codes.greatest
            best_offset[lane] = low[lane] if codes.has_offset else _ZERO
            best_error[lane] = np.inf

        for trial in range(len(trials) + 1):
            if trial < len(trials):
                first, last = trials[trial, 0], trials[trial, 1]
                for lane in range(LANES):
                    slope[lane] = (last - first) * _inverse(high[lane] - low[lane])
                    intercept[lane] = last - slope[lane] * high[lane]
            else:  # last, the codes that are nearest under the best fit so far
                for lane in range(LANES):
                    slope[lane] = _inverse(best_scale[lane])
                    intercept[lane] = -best_offset[lane] * slope[lane]

            for lane in range(LANES):
                sum_wq[lane] = sum_wqq[lane] = sum_wqx[lane] = 0
            for start in range(0, length, _unrolled(codes.levels)):
                xs, ws = x[start:], w[start:]
                for lane in range(LANES):
                    wq, wqq, wqx = sum_wq[lane], sum_wqq[lane], sum_wqx[lane]
                    for i in range(_unrolled(codes.levels)):
                        q = _nearest_code(xs[i, lane] * slope[lane] + intercept[lane], codes)
                        weighted = ws[i, lane] * q
                        wq += weighted
                        wqq += weighted * q
                        wqx += weighted * xs[i, lane]
                    sum_wq[lane], sum_wqq[lane], sum_wqx[lane] = wq, wqq, wqx

            for lane in range(LANES):
                scale, offset, error = _solve(
                    sum_w[lane], sum_wx[lane], sum_wq[lane], sum_wqq[lane], sum_wqx[lane], codes
                )
                better = error < best_error[lane]
                best_scale[lane] = pick(better, scale, best_scale[lane])
                best_offset[lane] = pick(better, offset, best_offset[lane])
                best_error[lane] = error if better else best_error[lane]


@inline
def _solve(
    w: np.float32, wx: np.float32, wq: np.float32, wqq: np.float32, wqx: np.float32, codes: Codes
) -> tuple[np.float32, np.float32, np.float32]:
    """The least-squares scale and offset for fixed codes, and their error less the sum of w x²."""
    determinant = w * wqq - wq * wq
    offset = (wqq * wx - wq * wqx) / determinant
    solvable = codes.has_offset & (determinant > np.float32(1e-6) * w * wqq)
    offset = offset if solvable & (offset < codes.greatest_offset) else _ZERO
    scale = (wqx - offset * wq) / wqq  # NaN if every code is zero, and such a trial never wins
    error = offset * (offset * w - wx - wx) - scale * (wqx - offset * wq)
    return scale, offset, error


@kernel
def _round_multipliers(
    values: Array,
    weights: Array,
    codes: Codes,
    bounds: tuple[np.float32, np.float32],
    wanted: Array,
    units: Array,
    chosen: Array,
) -> None:
    work = np.empty((7, LANES), np.float32)
    counts, terms, slope, errors, best_error = work[0:2], work[2:4], work[4], work[5], work[6]
    for batch in range(len(values)):
        x, w = values[batch], weights[batch]
        for lane in range(LANES):
            best_error[lane] = np.inf
        for ups in range(4 if codes.has_offset else 2):  # a bit for each term: down or up
            for term in range(2):
                want, unit, up = (
                    wanted[term, batch],
                    units[term, batch],
                    np.float32(ups >> term & 1),
                )
                for lane in range(LANES):
                    count = clamped(np.floor(want[lane] * _inverse(unit[lane])) + up, *bounds)
                    counts[term, lane], terms[term, lane] = count, count * unit[lane]
            for lane in range(LANES):
                slope[lane], errors[lane] = _inverse(terms[0, lane]), 0
            for start in range(0, len(x), _unrolled(codes.levels)):
                xs, ws = x[start:], w[start:]
                for lane in range(LANES):
                    scale, offset, error = terms[0, lane], terms[1, lane], errors[lane]
                    for i in range(_unrolled(codes.levels)):
                        moved = xs[i, lane] - offset
                        miss = moved - scale * _nearest_code(moved * slope[lane], codes)
                        error += ws[i, lane] * miss * miss
                    errors[lane] = error
            for term in range(2):
                best = chosen[term, batch]
                for lane in range(LANES):
                    best[lane] = pick(
                        errors[lane] < best_error[lane], counts[term, lane], best[lane]
                    )
            for lane in range(LANES):
                best_error[lane] = clamped(errors[lane], _ZERO, best_error[lane])
