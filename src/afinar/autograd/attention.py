"""Causal attention over packed rows that share their first tokens.

On short rows, batched matrix products beat torch's fused CPU attention. They serve any dtype and
head size; float32 has kernels of its own.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from afinar.autograd.attention_kernels import FusedAttention
from afinar.autograd.cpu import fits_kernels
from afinar.autograd.devices import send

_QUERIES = 96  # a block of queries skips all keys after its last, and its scores stay in the cache


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Sequence[int], scale: float | None = None
) -> Tensor:
    """Attention for q of [tokens, heads, d] and k, v of [tokens, KV heads, d], shaped like q.

    Tokens before bounds[0] are a prefix that every row sees. Row i is bounds[i]:bounds[i + 1].
    """
    scale = q.shape[2] ** -0.5 if scale is None else scale
    bounds = [operator.index(bound) for bound in bounds]  # they may be a tensor, as cu_seqlens is
    edges = [0, *bounds]
    if not (q.ndim == k.ndim == 3 and k.shape == v.shape == (len(q), k.shape[1], q.shape[2])):
        raise ValueError(f"q, k and v do not fit: {[list(x.shape) for x in (q, k, v)]}")
    if q.shape[1] % k.shape[1] or not q.dtype == k.dtype == v.dtype:
        raise ValueError("q, k and v need one dtype, and each key head as many query heads")
    if edges != sorted(edges) or not edges[-1] == len(q) > 0:
        raise ValueError(f"bounds must rise to the {len(q)} tokens, and are {list(bounds)}")
    bounds = sorted(set(bounds))  # without empty rows
    if len(bounds) == 1:  # a prefix alone is a row
        bounds = [0, len(q)]
    if not q.is_cpu:
        return padded_attention(q, k, v, bounds, scale)
    operation = FusedAttention if fits_kernels(q, q.shape[2]) else _PackedAttention
    result: Tensor = operation.apply(q, k, v, bounds, scale)
    return result


def padded_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Sequence[int], scale: float
) -> Tensor:
    """The same by torch's fused attention, which wins on a GPU. Each row gets its own prefix."""
    sources, places = _layout(tuple(bounds), q.device)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x[sources].transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    return out.transpose(1, 2).flatten(0, 1)[places]


@functools.lru_cache(1)  # every layer asks for the same
def _layout(bounds: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The token for each place in [rows, longest row], and a flat place for each token."""
    prefix = torch.arange(bounds[0])
    rows = [torch.cat([prefix, torch.arange(*pair)]) for pair in itertools.pairwise(bounds)]
    sources = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    own = (i * sources.shape[1] + torch.arange(bounds[0], len(row)) for i, row in enumerate(rows))
    return send(sources, device), send(torch.cat([prefix, *own]), device)


class _PackedAttention(torch.autograd.Function):
    """With P = softmax(scale·Q·Kᵀ) and O = P·V, and dS = P ∘ (dO·Vᵀ − rowsum(dO ∘ O)):

    dV = Pᵀ·dO,  dQ = scale·dS·K,  dK = scale·dSᵀ·Q.

    P is computed again in the backward pass, so memory grows with the tokens, not their square.
    Queries are laid out [KV heads, tokens × group, d]: all that share a key head form one matrix.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Sequence[int], scale: float
    ) -> Tensor:
        group = q.shape[1] // k.shape[1]
        queries = _regroup(q, group) * scale
        kv = torch.stack([k.transpose(0, 1), v.transpose(0, 1)])  # [2, KV heads, tokens, d]
        blocks = []
        for prefix, row in _rows(bounds):
            keys, values = torch.cat([kv[:, :, :prefix], kv[:, :, row]], dim=2)
            for block, seen in _blocks(prefix, row, group):
                weights = _weights(queries[:, block], keys[:, :seen], group)
                blocks.append(weights.bmm(values[:, :seen]))
        out = _regroup(torch.cat(blocks, dim=1), group)
        ctx.save_for_backward(queries, kv, out)
        ctx.bounds, ctx.scale, ctx.group = bounds, scale, group
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        queries, kv, out = ctx.saved_tensors
        group = ctx.group
        offsets = _regroup((d_out * out).sum(2, keepdim=True), group)
        d_out = _regroup(d_out, group)
        d_kv, d_blocks = torch.zeros_like(kv), []
        for prefix, row in _rows(ctx.bounds):
            visible = torch.cat([kv[:, :, :prefix], kv[:, :, row]], dim=2)
            d_visible = torch.zeros_like(visible)
            for block, seen in _blocks(prefix, row, group):
                keys, values = visible[:, :, :seen]
                asking, d_answer = queries[:, block], d_out[:, block]
                weights = _weights(asking, keys, group)
                d_scores = d_answer.bmm(values.mT).sub_(offsets[:, block]).mul_(weights)
                d_blocks.append(d_scores.bmm(keys))
                d_visible[0, :, :seen].add_(d_scores.mT.bmm(asking))
                d_visible[1, :, :seen].add_(weights.mT.bmm(d_answer))
            d_kv[:, :, :prefix] += d_visible[:, :, :prefix]
            d_kv[:, :, row] += d_visible[:, :, prefix:]
        dq = _regroup(torch.cat(d_blocks, dim=1).mul_(ctx.scale), group)
        return dq, d_kv[0].transpose(0, 1), d_kv[1].transpose(0, 1), None, None


def _rows(bounds: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """The prefix and then each row: how many prefix tokens it sees, and its own tokens."""
    if bounds[0]:
        yield 0, slice(0, bounds[0])
    for start, stop in itertools.pairwise(bounds):
        yield bounds[0], slice(start, stop)


def _blocks(prefix: int, row: slice, group: int) -> Iterator[tuple[slice, int]]:
    """Even blocks of a row's queries, each with the number of keys that it sees."""
    length = row.stop - row.start
    count = -(-length // _QUERIES)
    for start, stop in itertools.pairwise(length * i // count for i in range(count + 1)):
        yield slice((row.start + start) * group, (row.start + stop) * group), prefix + stop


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
