"""Encoding the IQ2 and IQ3 types: each run's scale, and the nearest point for each group of values.

At a given scale the search is exhaustive, and still cheap. A point's error is the sum of those of
its two halves, and so on down to single values, and few of those parts are distinct. So each
part's error is found once, and a point costs one addition. Runs lie across vector lanes as in
`ggml_search`, which makes every look-up a plain load.
"""

import functools
from typing import NamedTuple

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import bits_of, float_of
from afinar.checkpoint.jit import inline, kernel
from afinar.codecs import bit_fields, ggml_search
from afinar.codecs.ggml_codebooks import GROUP, LENGTH, NEGATIVE, TOP_COUNT, Codebook
from afinar.codecs.ggml_search import LANES, Lanes
from afinar.codecs.ggml_tables import rounded_to_half
from afinar.codecs.runs import pick

_TRIALS = {8: (0.87, 1.15), 4: (0.85, 1.0, 1.15)}
"""By the values in a point: the scales to try first, as multiples of a run's likely one."""

_ZERO, _ONE, _TINY = np.float32(0), np.float32(1), np.float32(1e-30)
_INDEX_MASK = 511  # a handful's index takes the place of an error's last bits
_HANDFUL = 4  # points with the same first half, which are compared at once


class _Parts(NamedTuple):
    """A codebook as the kernel takes it, in levels: single values, their pairs, pairs of those.

    A level's errors are flat, and LANES for each part. A part is named by where its errors begin.
    """

    magnitudes: Array
    points: Array
    pairs: Array
    """[part, 2]: the two parts of the level before that make up each part."""
    fours: Array
    """The same for the next level. It is empty if points have only four values."""
    handfuls: Array
    """[handful, 1 + _HANDFUL]: the first half of its points, and then each one's second half."""
    members: Array
    """[handful, _HANDFUL]: those points."""
    has_parity: bool


class _Fit(NamedTuple):
    """Each run's nearest codes at its scale. The levels are q, the values x, the weights w."""

    scales: Array
    codes: Array
    """[run, position in it]"""
    sums: Array
    """[2, run]: of w q x, and of w q²."""

    @property
    def errors(self) -> Array:
        """Less the sum of w x², which no choice changes."""
        return np.asarray(self.scales * (self.scales * self.sums[1] - 2 * self.sums[0]))


def encode(book: Codebook, values: Array, importance: Array | None) -> Array:
    """The blocks of a float32 matrix. Raises OverflowError if a scale exceeds float16."""
    lanes = ggml_search.lay_out(values, book.run, importance, has_offset=False)
    with np.errstate(all="ignore"):
        wanted = _free_scales(book, lanes).reshape(-1, LENGTH // book.run)
        units = wanted.max(axis=1, keepdims=True) / (2 * TOP_COUNT + 1)
        counts = np.floor(np.nan_to_num(wanted / units) / 2 - 0.5).clip(0, TOP_COUNT - 1)
        lower, upper = (_fit(book, lanes, ((2 * counts + odd) * units).ravel()) for odd in (1, 3))
        is_raised = upper.errors < lower.errors
        counts += is_raised.reshape(counts.shape)
        # With the codes settled, least squares gives each block's unit.
        wqx, wqq = np.where(is_raised, upper.sums, lower.sums).reshape(2, *counts.shape)
        odd = 2 * counts + 1
        weighted = odd if importance is None else odd * _stakes(importance, book.run, len(values))
        units = (weighted * wqx).sum(axis=1) / (weighted * odd * wqq).sum(axis=1)
    blocks = np.zeros((len(counts), book.nbytes), np.uint8)
    blocks.view(np.float16)[:, 0] = rounded_to_half(units / np.float32(book.unit))
    bit_fields.put(blocks, counts, book.counts)
    book.put_codes(blocks, np.where(is_raised[:, None], upper.codes, lower.codes))
    return blocks


def nearest_codes(book: Codebook, values: Array, weights: Array, scales: Array) -> Array:
    """uint8 codes for `values` [run, 8n], whose squared errors all count by `weights` [8n]."""
    laid = ggml_search.across_lanes(values)
    spread = np.tile(weights[:, None], (len(laid), 1, LANES))
    return _fit(book, Lanes(laid, spread, len(values)), scales).codes


def _free_scales(book: Codebook, lanes: Lanes) -> Array:
    """Each run's best scale as a real number."""
    x, w, size = lanes.values, lanes.weights, book.points.shape[1]
    likely = np.abs(x).max(axis=1) / book.magnitudes[-1]
    if size == GROUP:  # few such points reach the top, so the run's spread counts as much
        spread = (w * x * x).sum(axis=1) / w.sum(axis=1)
        likely = np.sqrt(likely * np.sqrt(spread / np.square(book.magnitudes[book.points]).mean()))
    trials = (likely.ravel()[: lanes.runs] * factor for factor in _TRIALS[size])
    wqx, wqq = np.stack([_fit(book, lanes, scales).sums for scales in trials], axis=1)
    return np.asarray(np.choose(np.argmax(wqx * wqx / wqq, axis=0), wqx / wqq))


def _stakes(importance: Array, run: int, height: int) -> Array:
    """[block, run]: what each run's weights were divided by, as a share of its block's most."""
    tops = importance.reshape(-1, LENGTH // run, run).max(axis=2) + _TINY
    return np.tile(tops / tops.max(axis=1, keepdims=True), (height, 1))


def _fit(book: Codebook, lanes: Lanes, scales: Array) -> _Fit:
    batches, length, _ = lanes.values.shape
    padded, sums = np.ones((batches, LANES), np.float32), np.zeros((2, batches, LANES), np.float32)
    padded.ravel()[: lanes.runs] = scales
    codes = np.empty((batches, LANES, length), np.uint8)
    _search(lanes.values, lanes.weights, padded, _parts(book), codes, sums)
    return _Fit(
        scales, codes.reshape(-1, length)[: lanes.runs], sums.reshape(2, -1)[:, : lanes.runs]
    )


@functools.cache
def _parts(book: Codebook) -> _Parts:
    parts = book.points + book.magnitudes.size * np.arange(book.points.shape[1])
    levels = [np.empty((0, 2), int)] * 2
    for level in range(parts.shape[1] // 4):
        levels[level], which = np.unique(parts.reshape(-1, 2), axis=0, return_inverse=True)
        parts = which.reshape(len(parts), -1)
    alike = (np.flatnonzero(parts[:, 0] == half) for half in np.unique(parts[:, 0]))
    filled = [np.resize(own, len(own) + -len(own) % _HANDFUL) for own in alike]  # with repeats
    members = np.concatenate(filled).reshape(-1, _HANDFUL)
    assert len(members) <= _INDEX_MASK
    halves = np.hstack([parts[members[:, :1], 0], parts[members, 1]])
    pairs, fours, handfuls = ((LANES * each).astype(np.uint32) for each in (*levels, halves))
    return _Parts(book.magnitudes, book.points, pairs, fours, handfuls, members, book.has_parity)


@kernel
def _search(
    values: Array, weights: Array, scales: Array, book: _Parts, codes: Array, sums: Array
) -> None:
    size = book.points.shape[1]
    singles = np.empty(size * book.magnitudes.size * LANES, np.float32)
    pairs = np.empty(len(book.pairs) * LANES, np.float32)
    fours = np.empty(len(book.fours) * LANES, np.float32)
    halves = fours if fours.size else pairs
    signs, aims = np.empty((GROUP, LANES), np.float32), np.empty((GROUP, LANES), np.float32)
    work, keys = np.empty((3, LANES), np.float32), np.empty(LANES, np.int32)
    for batch in range(len(values)):
        for group in range(0, values.shape[1], GROUP):
            x, w = values[batch, group : group + GROUP], weights[batch, group : group + GROUP]
            _take_signs(x, w, scales[batch], book, work, signs, aims)
            for first in range(0, GROUP, size):
                _single_errors(aims[first : first + size], w[first:], book.magnitudes, singles)
                _add_up(singles, book.pairs, pairs)
                _add_up(pairs, book.fours, fours)
                _best_handfuls(halves, book.handfuls, keys)
                for lane in range(LANES):
                    best = np.uint32(keys[lane] & _INDEX_MASK)
                    point = book.members[best, _best_member(halves, book.handfuls, best, lane)]
                    wqx = wqq = _ZERO
                    for i in range(size):
                        rank, at = book.points[point, i], np.uint32(first + i)
                        level = signs[at, lane] * book.magnitudes[rank]
                        codes[batch, lane, np.uint32(group + at)] = rank + NEGATIVE * (level < 0)
                        wqx += w[at, lane] * level * x[at, lane]
                        wqq += w[at, lane] * level * level
                    sums[0, batch, lane] += wqx
                    sums[1, batch, lane] += wqq


@inline
def _take_signs(
    x: Array, w: Array, scales: Array, book: _Parts, work: Array, signs: Array, aims: Array
) -> None:
    """`aims` become the magnitudes that the values ask for, in units of the scale.

    To mend the parity, the value that loses least takes the wrong sign, and aims below zero.
    """
    parity, least, cheapest = work[0], work[1], work[2]
    reach = np.float32(3) * book.magnitudes[0]
    for lane in range(LANES):
        parity[lane], least[lane], cheapest[lane] = 1, np.inf, 0
    for i in range(GROUP):
        for lane in range(LANES):
            signs[i, lane] = -_ONE if x[i, lane] < 0 else _ONE
            aims[i, lane] = abs(x[i, lane]) / max(scales[lane], _TINY)
        for lane in range(LANES):
            loss = w[i, lane] * aims[i, lane] * (aims[i, lane] + reach)
            parity[lane] *= signs[i, lane]
            cheapest[lane] = pick(loss < least[lane], i, cheapest[lane])
            least[lane] = pick(loss < least[lane], loss, least[lane])
    for i in range(GROUP if book.has_parity else 0):
        for lane in range(LANES):
            flip = pick(cheapest[lane] == i, parity[lane], _ONE)
            signs[i, lane] *= flip
            aims[i, lane] *= flip


@inline
def _single_errors(aims: Array, w: Array, magnitudes: Array, errors: Array) -> None:
    for i in range(len(aims)):
        for rank in range(magnitudes.size):
            magnitude, start = magnitudes[rank], np.uint32((i * magnitudes.size + rank) * LANES)
            for lane in range(LANES):
                miss = aims[i, lane] - magnitude
                errors[start + lane] = w[i, lane] * miss * miss


@inline
def _add_up(errors: Array, parts: Array, sums: Array) -> None:
    for index in range(len(parts)):
        left, right, start = parts[index, 0], parts[index, 1], np.uint32(index * LANES)
        for lane in range(LANES):
            sums[start + lane] = errors[left + lane] + errors[right + lane]


@inline
def _best_handfuls(errors: Array, handfuls: Array, keys: Array) -> None:
    """Each lane's least error, whose last bits say which handful to find it in.

    Errors are not negative, so they order as their bits do.
    """
    keys[:] = bits_of(np.inf)
    for k in range(len(handfuls)):
        first, a, b = handfuls[k, 0], handfuls[k, 1], handfuls[k, 2]
        c, d = handfuls[k, 3], handfuls[k, 4]
        for lane in range(LANES):
            least = min(
                _bits(errors[a + lane]),
                _bits(errors[b + lane]),
                _bits(errors[c + lane]),
                _bits(errors[d + lane]),
            )
            total = _bits(errors[first + lane] + float_of(least))
            keys[lane] = min(keys[lane], np.int32(total & (0x7FFFFFFF - _INDEX_MASK) | k))


@inline
def _best_member(errors: Array, handfuls: Array, index: np.uint32, lane: int) -> np.uint32:
    key = np.int64(2**63 - 1)
    for k in range(_HANDFUL):
        key = min(key, np.int64(_bits(errors[handfuls[index, 1 + k] + lane])) << 32 | k)
    return np.uint32(key)


@inline
def _bits(error: np.float32) -> np.int32:
    return np.int32(bits_of(error))
