"""Packed attention as two float32 kernels for the CPU. attention.py derives the formulas.

A job is one head of one row. Its keys and values are gathered once and then stay in the cache,
as does each block's scores. Scores are in base 2, which makes the exponential cheaper.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.autograd.cpu import arrays, exp2, parallel_kernel
from afinar.autograd.tiles import COLUMNS, multiply
from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import float_of
from afinar.checkpoint.jit import inline

_QUERIES = 32


class FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Sequence[int], scale: float
    ) -> Tensor:
        q, k, v = q * (scale * math.log2(math.e)), k.contiguous(), v.contiguous()
        # For the prefix and then each row: the prefix tokens that it sees, its start and its stop.
        rows = [(0, 0, bounds[0]), *((bounds[0], *pair) for pair in itertools.pairwise(bounds))]
        out, log_sums = q.new_empty(q.shape), q.new_empty(q.shape[:2])
        _forward(np.array(rows), *arrays(q, k, v, out, log_sums))
        ctx.save_for_backward(q, k, v, out, log_sums)
        ctx.rows, ctx.scale = rows, scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums = ctx.saved_tensors
        prefix = ctx.rows[0][2]
        # Jobs share keys, so each writes its own gradient of them, and those are summed below.
        dq, d_kv = q.new_empty(q.shape), q.new_empty(2, *q.shape)
        d_prefix = q.new_zeros(len(ctx.rows), 2, prefix, *q.shape[1:])
        offsets = (d_out * out).sum(2)
        _backward(
            np.array(ctx.rows), *arrays(q, k, v, log_sums, d_out, offsets, dq, d_kv, d_prefix)
        )
        d_kv[:, :prefix] += d_prefix.sum(0)
        dk, dv = d_kv.unflatten(2, (k.shape[1], -1)).sum(3)
        return dq.mul_(ctx.scale), dk.mul_(math.log(2)), dv, None, None


@inline
def _padded(count: int) -> int:
    return (count + COLUMNS - 1) // COLUMNS * COLUMNS


@inline
def _visible(x: Array, head: np.int64, prefix: int, start: int, stop: int) -> tuple[Array, Array]:
    """The keys or values that a row sees, padded with zeros: [tokens, d], and the transpose."""
    count, size = prefix + stop - start, x.shape[2]
    plain = np.zeros((_padded(count), size), np.float32)
    turned = np.zeros((size, _padded(count) | COLUMNS), np.float32)  # an odd number of cache lines
    for token in range(count):
        source = x[token if token < prefix else start + token - prefix, head]
        for i in range(size):
            plain[token, i] = turned[i, token] = source[i]
    return plain, turned


@inline
def _largest(scores: Array, count: int) -> np.float32:
    # With a negative number's other bits flipped, floats order as integers, which vectorise.
    bits, top = scores.view(np.int32), np.int32(-(2**31))
    for i in range(count):
        top = max(top, np.int32(bits[i] ^ ((bits[i] >> 31) & 0x7FFFFFFF)))
    return float_of(top ^ ((top >> 31) & 0x7FFFFFFF))


@inline
def _weigh(scores: Array, count: int, width: int, level: np.float32) -> np.float32:
    """Turn the first `count` scores into 2^(score − level), the rest into 0; return their sum."""
    total = np.float32(0)
    for i in range(width):
        scores[i] = exp2(scores[i] - level) if i < count else np.float32(0)
        total += scores[i]
    return total


@parallel_kernel
def _forward(rows: Array, q: Array, k: Array, v: Array, out: Array, log_sums: Array) -> None:
    for job in numba.prange(q.shape[1] * len(rows)):
        head, row = divmod(np.int64(job), len(rows))
        _forward_job(rows[row], head, q, k, v, out, log_sums)


@inline
def _forward_job(
    row: Array, head: np.int64, q: Array, k: Array, v: Array, out: Array, log_sums: Array
) -> None:
    prefix, start, stop, kv_head = row[0], row[1], row[2], head * k.shape[1] // q.shape[1]
    _, keys_turned = _visible(k, kv_head, prefix, start, stop)
    values, _ = _visible(v, kv_head, prefix, start, stop)
    scores = np.empty((_QUERIES, keys_turned.shape[1]), np.float32)
    for first in range(start, stop, _QUERIES):
        count, before = min(_QUERIES, stop - first), prefix + first - start
        block, width = slice(first, first + count), _padded(before + count)
        multiply(q[block, head], keys_turned, scores[:, :width], False)
        for i in range(count):
            top = _largest(scores[i], before + i + 1)
            total = _weigh(scores[i], before + i + 1, width, top)
            log_sums[first + i, head] = top + np.log2(total)
            for j in range(width):
                scores[i, j] *= np.float32(1) / total
        multiply(scores[:count, :width], values, out[block, head], False)


@parallel_kernel
def _backward(
    rows: Array,
    q: Array,
    k: Array,
    v: Array,
    log_sums: Array,
    d_out: Array,
    offsets: Array,
    dq: Array,
    d_kv: Array,
    d_prefix: Array,
) -> None:
    for job in numba.prange(q.shape[1] * len(rows)):
        head, row = divmod(np.int64(job), len(rows))
        prefix, start, stop = rows[row, 0], rows[row, 1], rows[row, 2]
        d_visible = _backward_job(rows[row], head, q, k, v, log_sums, d_out, offsets, dq)
        for part in range(2):
            for token in range(prefix + stop - start):
                shared, own = d_prefix[row, part], d_kv[part]
                target = (
                    shared[token, head] if token < prefix else own[start + token - prefix, head]
                )
                for i in range(target.size):
                    target[i] = d_visible[part, token, i]


@inline
def _backward_job(
    row: Array,
    head: np.int64,
    q: Array,
    k: Array,
    v: Array,
    log_sums: Array,
    d_out: Array,
    offsets: Array,
    dq: Array,
) -> Array:
    """Fills the job's part of dq, and returns the gradients of the keys and values that it sees."""
    prefix, start, stop, kv_head = row[0], row[1], row[2], head * k.shape[1] // q.shape[1]
    keys, keys_turned = _visible(k, kv_head, prefix, start, stop)
    _, values_turned = _visible(v, kv_head, prefix, start, stop)
    d_visible = np.zeros((2, *keys.shape), np.float32)
    weights = np.empty((_QUERIES, keys_turned.shape[1]), np.float32)
    d_scores = np.empty_like(weights)
    for first in range(start, stop, _QUERIES):
        count, before = min(_QUERIES, stop - first), prefix + first - start
        block, width = slice(first, first + count), _padded(before + count)
        multiply(q[block, head], keys_turned, weights[:, :width], False)
        multiply(d_out[block, head], values_turned, d_scores[:, :width], False)
        for i in range(count):
            _weigh(weights[i], before + i + 1, width, log_sums[first + i, head])
            offset = offsets[first + i, head]
            for j in range(width):
                d_scores[i, j] = weights[i, j] * (d_scores[i, j] - offset)
        multiply(d_scores[:count, :width], keys, dq[block, head], False)
        multiply(d_scores[:count, :width].T, q[block, head], d_visible[0], True)
        multiply(weights[:count, :width].T, d_out[block, head], d_visible[1], True)
    return d_visible
