"""plain/cached_attention.py as one kernel.

Each block of `COLUMNS` keys is stored turned, as [d, COLUMNS], so that it is the right factor of a
multiplication just as it lies. Scores are in base 2.
"""

import numba
import numpy as np
from torch import Tensor

from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline
from afinar.kernels.cpu.launch import LOG2_E, arrays, parallel_kernel, rounded_up, strided_arrays
from afinar.kernels.cpu.softmax import exponentiate
from afinar.kernels.cpu.tiles import COLUMNS, multiply_few

_QUERIES = 24
_UNSEEN = np.float32(-1e30)


def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, held: Tensor, spans: Array, scale: float, window: int
) -> Tensor:
    out, [[keys, values]] = q.new_empty(q.shape), arrays(held)
    keys = keys.reshape(*keys.shape[:2], -1, q.shape[2], COLUMNS)
    gain = np.float32(scale * LOG2_E)
    _attend(spans, window, gain, keys, values, *strided_arrays(q, k, v, out))
    return out


@parallel_kernel
def _attend(
    spans: Array,
    window: int,
    gain: np.float32,
    keys: Array,
    values: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
) -> None:
    """A job is one span and one KV head. They are dealt out by head, since spans are uneven."""
    firsts, group = np.cumsum(spans[:, 2]) - spans[:, 2], q.shape[1] // k.shape[1]
    for job in numba.prange(len(spans) * k.shape[1]):
        head, span = np.int64(job) // len(spans), np.int64(job) % len(spans)
        row, start, count = spans[span, 0], spans[span, 1], spans[span, 2]
        own_keys, own_values, first = keys[row, head], values[row, head], firsts[span]
        for token in range(count):
            block, lane = divmod(start + token, COLUMNS)
            for i in range(k.shape[2]):
                own_keys[block, i, lane] = k[first + token, head, i]
                own_values[start + token, i] = v[first + token, head, i]
        heads, step = slice(head * group, (head + 1) * group), max(1, _QUERIES // group)
        for token in range(0, count, step):
            some = slice(first + token, first + min(token + step, count))
            _attend_block(
                q[some, heads], own_keys, own_values, start + token, window, gain, out[some, heads]
            )


@inline
def _attend_block(
    q: Array, keys: Array, values: Array, start: int, window: int, gain: np.float32, out: Array
) -> None:
    """q and out are [tokens, the heads that share these keys, d]."""
    tokens, group, width = q.shape
    queries = np.empty((tokens * group, width), np.float32)
    for query in range(len(queries)):
        for i in range(width):
            queries[query, i] = q[query // group, query % group, i] * gain
    lowest = max(0, start + 1 - window) // COLUMNS * COLUMNS
    seen = start + tokens - lowest
    scores = np.empty((len(queries), rounded_up(seen, COLUMNS)), np.float32)
    for column in range(0, seen, COLUMNS):
        block = keys[(lowest + column) // COLUMNS]
        multiply_few(queries, block, scores[:, column : column + COLUMNS], False)
    tops, sums = np.empty(len(queries), np.float32), np.empty(len(queries), np.float32)
    for query in range(len(queries)):
        before = start + query // group - lowest
        scores[query, : max(0, before + 1 - window)] = _UNSEEN
        exponentiate(scores[query : query + 1], before, np.float32(1), tops[query:], sums[query:])
    multiply_few(scores[:, :seen], values[lowest:], queries, False)
    for query in range(len(queries)):
        share = np.float32(1) / sums[query]
        for i in range(width):
            out[query // group, query % group, i] = queries[query, i] * share
