"""Packed attention as two kernels. plain/attention.py derives the formulas.

A job is one segment and some heads that share their keys. Its keys and values are gathered once and
then stay in the cache, as does each block's scores. Scores are in base 2, which makes the
exponential cheaper.
"""

import functools
import itertools
from collections import defaultdict
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline
from afinar.kernels.cpu.dropout import drop, new_keys
from afinar.kernels.cpu.launch import LOG2_E, arrays, parallel_kernel, rounded_up, strided_arrays
from afinar.kernels.cpu.softmax import differentiate, exponentiate
from afinar.kernels.cpu.tiles import COLUMNS, multiply
from afinar.kernels.segments import Segments

_QUERIES = 18


class FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments,
        scale: float,
        dropout: float,
    ) -> Tensor:
        jobs = _jobs(segments, q.shape[1], k.shape[1], torch.get_num_threads())
        mask = new_keys() if dropout else np.empty(0, np.uint32)
        ctx.work = *jobs, np.float32(scale), np.float32(dropout), mask
        out, log_sums = q.new_empty(q.shape), q.new_empty(q.shape[:2])
        _forward(*ctx.work, *strided_arrays(q, k, v), *arrays(out, log_sums))
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *results = ctx.saved_tensors
        # Jobs share keys, so each thread sums its own gradient of them.
        dq, d_kv = q.new_empty(q.shape), q.new_zeros(len(ctx.work[0]) - 1, 2, *k.shape)
        _backward(*ctx.work, *strided_arrays(q, k, v), *arrays(*results, d_out, dq, d_kv))
        return dq, *d_kv.sum(0), None, None, None


@functools.lru_cache(1)  # every layer asks for the same
def _jobs(segments: Segments, heads: int, kv_heads: int, threads: int) -> tuple[Array, Array]:
    """The edges of each thread's equal share of the work, and its jobs.

    A job is the five numbers of a `Segment`, its first head and the one after its last.
    """
    lengths = {each: each.stop - each.start for each in segments}
    costs = {each: own * (2 * each.before + own + 2 * _QUERIES) for each, own in lengths.items()}
    share, done = heads * sum(costs.values()) / threads, 0
    jobs: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for (segment, cost), head in itertools.product(costs.items(), range(heads)):
        jobs[int((done + cost / 2) / share), *segment, head * kv_heads // heads].append(head)
        done += cost
    edges = np.searchsorted([thread for thread, *_ in jobs], range(threads + 1))
    return edges, np.array([(*key[1:6], own[0], own[-1] + 1) for key, own in jobs.items()])


@inline
def _extent(job: Array) -> tuple[int, int, int]:
    """How many tokens come before a job's own, and the start and stop of those."""
    return job[0] + job[2] - job[1], job[3], job[4]


@inline
def _place(job: Array, token: int) -> np.uint64:
    """Where the pack has one of the tokens that a job sees."""
    earlier, start, _ = _extent(job)
    if token >= earlier:
        return np.uint64(start + token - earlier)
    return np.uint64(token if token < job[0] else job[1] + token - job[0])


@inline
def _gathered(x: Array, head: int, job: Array, gain: np.float32) -> Array:
    """The keys or values that a job sees, as [tokens, d], padded with zeros."""
    earlier, start, stop = _extent(job)
    count = earlier + stop - start
    plain = np.empty((rounded_up(count, COLUMNS), x.shape[2]), np.float32)
    for token in range(count):
        source = _place(job, token)
        for i in range(x.shape[2]):
            plain[token, i] = x[source, head, i] * gain
    plain[count:] = 0
    return plain


@inline
def _turned(plain: Array, gain: np.float32) -> Array:
    turned = np.empty((plain.shape[1], len(plain) | COLUMNS), np.float32)  # odd in cache lines
    for first in range(0, len(plain), COLUMNS):
        for i in range(plain.shape[1]):
            for token in range(COLUMNS):
                turned[i, np.uint64(first + token)] = plain[np.uint64(first + token), i] * gain
    return turned


@inline
def _drop_block(
    scores: Array,
    count: int,
    seen: int,
    q: Array,
    first: int,
    head: int,
    rate: np.float32,
    mask: Array,
) -> None:
    """Dropout on the weights of `count` queries, or on their gradients, if there is any."""
    for i in range(count if rate else 0):
        drop(scores[i][:seen], np.int64((first + i) * q.shape[1] + head) * len(q), rate, mask)


@parallel_kernel
def _forward(
    edges: Array,
    jobs: Array,
    scale: np.float32,
    rate: np.float32,
    mask: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    log_sums: Array,
) -> None:
    for share in numba.prange(len(edges) - 1):
        for job in jobs[edges[share] : edges[share + 1]]:
            _forward_job(job, scale, rate, mask, q, k, v, out, log_sums)


@inline
def _forward_job(
    job: Array,
    scale: np.float32,
    rate: np.float32,
    mask: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    log_sums: Array,
) -> None:
    earlier, start, stop = _extent(job)
    kv_head = job[5] * k.shape[1] // q.shape[1]
    keys_turned = _turned(_gathered(k, kv_head, job, scale), LOG2_E)
    values = _gathered(v, kv_head, job, np.float32(1))
    room = np.empty((_QUERIES, keys_turned.shape[1]), np.float32)
    tops, sums = np.empty(_QUERIES, np.float32), np.empty(_QUERIES, np.float32)
    for first in range(start, stop, _QUERIES):
        count, before = min(_QUERIES, stop - first), earlier + first - start
        block, scores = (
            slice(first, first + count),
            room[:count, : rounded_up(before + count, COLUMNS)],
        )
        for head in range(job[5], job[6]):
            multiply(q[block, head], keys_turned, scores, False)
            exponentiate(scores, before, np.float32(1), tops, sums)
            _drop_block(room, count, before + count, q, first, head, rate, mask)
            multiply(scores[:, : before + count], values, out[block, head], False)
            for i in range(count):
                log_sums[first + i, head] = tops[i] + np.log2(sums[i])
                answer, share = out[first + i, head], np.float32(1) / sums[i]
                for j in range(answer.size):
                    answer[j] *= share


@parallel_kernel
def _backward(
    edges: Array,
    jobs: Array,
    scale: np.float32,
    rate: np.float32,
    mask: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    log_sums: Array,
    d_out: Array,
    dq: Array,
    d_kv: Array,
) -> None:
    for share in numba.prange(len(edges) - 1):
        for job in jobs[edges[share] : edges[share + 1]]:
            _backward_job(job, scale, rate, mask, q, k, v, out, log_sums, d_out, dq, d_kv[share])


@inline
def _backward_job(
    job: Array,
    scale: np.float32,
    rate: np.float32,
    mask: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    log_sums: Array,
    d_out: Array,
    dq: Array,
    d_kv: Array,
) -> None:
    earlier, start, stop = _extent(job)
    kv_head = job[5] * k.shape[1] // q.shape[1]
    keys, one = _gathered(k, kv_head, job, scale), np.float32(1)
    keys_turned, values_turned = (
        _turned(keys, LOG2_E),
        _turned(_gathered(v, kv_head, job, one), one),
    )
    d_keys, d_values = np.zeros_like(keys), np.zeros_like(keys)
    room = np.empty((2, _QUERIES, keys_turned.shape[1]), np.float32)
    offsets = np.empty(_QUERIES, np.float32)
    for first in range(start, stop, _QUERIES):
        count, before = min(_QUERIES, stop - first), earlier + first - start
        block, seen = slice(first, first + count), before + count
        width = rounded_up(seen, COLUMNS)
        weights, d_scores = room[0, :count, :width], room[1, :count, :width]
        for head in range(job[5], job[6]):
            queries, d_answers = q[block, head], d_out[block, head]
            for i in range(count):
                offset = np.float32(0)
                for j in range(out.shape[2]):
                    offset += d_out[first + i, head, j] * out[first + i, head, j]
                offsets[i] = offset
            multiply(queries, keys_turned, weights, False)
            multiply(d_answers, values_turned, d_scores, False)
            _drop_block(room[1], count, seen, q, first, head, rate, mask)
            differentiate(weights, d_scores, before, log_sums[block, head], offsets)
            _drop_block(room[0], count, seen, q, first, head, rate, mask)
            multiply(d_scores[:, :seen], keys, dq[block, head], False)
            multiply(d_scores.T, queries, d_keys[:seen], True)
            multiply(weights.T, d_answers, d_values[:seen], True)
    for token in range(earlier + stop - start):
        target = _place(job, token)
        for i in range(keys.shape[1]):
            d_kv[0, target, kv_head, i] += d_keys[token, i] * scale
            d_kv[1, target, kv_head, i] += d_values[token, i]
