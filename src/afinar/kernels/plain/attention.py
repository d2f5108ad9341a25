"""Packed attention by batched matrix multiplications, which on short rows beat torch's fused CPU
attention. They serve any dtype and head size."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from afinar.kernels.segments import Segment, Segments

_QUERIES = 96  # a block of queries skips all keys after its last, and its scores stay in the cache


class Attention(torch.autograd.Function):
    """With P = softmax(scale·Q·Kᵀ) and O = P·V, and dS = P ∘ (dO·Vᵀ − rowsum(dO ∘ O)):

    dV = Pᵀ·dO,  dQ = scale·dS·K,  dK = scale·dSᵀ·Q.

    P is computed again in the backward pass, so memory grows with the tokens, not their square.
    Queries are laid out [KV heads, tokens × group, d]: all that share a key head form one matrix.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        group = q.shape[1] // k.shape[1]
        queries = _regroup(q, group) * scale
        kv = torch.stack([k.transpose(0, 1), v.transpose(0, 1)])  # [2, KV heads, tokens, d]
        blocks = []
        for segment in segments:
            keys, values = torch.cat([kv[:, :, part] for part in segment.seen], dim=2)
            for block, seen in _blocks(segment, group):
                weights = _weights(queries[:, block], keys[:, :seen], group)
                blocks.append(weights.bmm(values[:, :seen]))
        out = _regroup(torch.cat(blocks, dim=1), group)
        ctx.save_for_backward(queries, kv, out)
        ctx.segments, ctx.scale, ctx.group = segments, scale, group
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        queries, kv, out = ctx.saved_tensors
        group = ctx.group
        offsets = _regroup((d_out * out).sum(2, keepdim=True), group)
        d_out = _regroup(d_out, group)
        d_kv, d_blocks = torch.zeros_like(kv), []
        for segment in ctx.segments:
            visible = torch.cat([kv[:, :, part] for part in segment.seen], dim=2)
            d_visible = torch.zeros_like(visible)
            for block, seen in _blocks(segment, group):
                keys, values = visible[:, :, :seen]
                asking, d_answer = queries[:, block], d_out[:, block]
                weights = _weights(asking, keys, group)
                d_scores = d_answer.bmm(values.mT).sub_(offsets[:, block]).mul_(weights)
                d_blocks.append(d_scores.bmm(keys))
                d_visible[0, :, :seen].add_(d_scores.mT.bmm(asking))
                d_visible[1, :, :seen].add_(weights.mT.bmm(d_answer))
            d_parts = d_visible.tensor_split([segment.prefix, segment.before], dim=2)
            for part, d_part in zip(segment.seen, d_parts, strict=True):
                d_kv[:, :, part] += d_part
        dq = _regroup(torch.cat(d_blocks, dim=1).mul_(ctx.scale), group)
        return dq, d_kv[0].transpose(0, 1), d_kv[1].transpose(0, 1), None, None


def _blocks(segment: Segment, group: int) -> Iterator[tuple[slice, int]]:
    """Even blocks of a segment's queries, each with the number of keys that it sees."""
    first, length = segment.start, segment.stop - segment.start
    count = -(-length // _QUERIES)
    for start, stop in itertools.pairwise(length * i // count for i in range(count + 1)):
        yield slice((first + start) * group, (first + stop) * group), segment.before + stop


def _weights(queries: Tensor, keys: Tensor, group: int) -> Tensor:
    """Attention weights for queries whose tokens are the last of the keys'."""
    scores = queries.bmm(keys.mT)
    tokens = queries.shape[1] // group
    scores[:, :, -tokens:] += _future(group, scores.dtype, scores.device)[: tokens * group, :tokens]
    return scores.softmax(2)


@functools.cache
def _future(group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    mask = torch.full((_QUERIES, _QUERIES), -torch.inf, dtype=dtype, device=device).triu(1)
    return mask.repeat_interleave(group, dim=0)


def _regroup(x: Tensor, group: int) -> Tensor:
    """[tokens, KV heads × group, d] as [KV heads, tokens × group, d], and back again."""
    return torch.unflatten(x, 1, (-1, group)).transpose(0, 1).flatten(1, 2)
