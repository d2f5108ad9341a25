"""Attention over a pack or a cache, a block of scores at a time (Dao, "FlashAttention-2", 2023).

A program finds its queries and keys in a table of `attention_plan`. So nothing is padded, keys are
read where they lie, and no kernel depends on the rows' lengths. The formulas are in
plain/attention.py.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from afinar.checkpoint import Array
from afinar.kernels.gpu import attention_plan
from afinar.kernels.gpu.launch import launch, strided
from afinar.kernels.segments import Segments

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_WINDOW = 1 << 30
_LEAST = 16  # of each side of a matrix that `tl.dot` takes


class FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        q, k, v = strided(q, k, v)
        sizes = _sizes(q, k)
        blocks = attention_plan.query_blocks(segments, sizes["QUERIES"], q.device)
        out, log_sums = _attended(q, k, v, blocks, scale, _NO_WINDOW, sizes)
        ctx.save_for_backward(q, k, v, out, log_sums)
        ctx.segments, ctx.scale = segments, scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums = ctx.saved_tensors
        sizes, offsets = _sizes(q, k), torch.empty_like(log_sums)
        dq, d_kv = torch.empty_like(out), k.new_zeros(2, *k.shape, dtype=torch.float32)
        shared = q, k, v, *_strides(q, k, v), ctx.scale, d_out.contiguous(), log_sums, offsets
        blocks = attention_plan.query_blocks(ctx.segments, sizes["QUERIES"], q.device)
        launch(_d_queries, (len(blocks), q.shape[1]), blocks, *shared, out, dq, **sizes)
        blocks = attention_plan.key_blocks(ctx.segments, sizes["KEYS"], q.device)
        if sizes["LANES"] >= 128:  # two sums of that width leave few registers
            sizes["QUERIES"] = max(_LEAST, sizes["QUERIES"] // 2)
        launch(_d_keys, (len(blocks), k.shape[1]), blocks, *shared, *d_kv, **sizes)
        return dq, *d_kv.to(k.dtype), None, None


def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, held: Tensor, spans: Array, scale: float, window: int
) -> Tensor:
    """As in plain/cached_attention.py."""
    (q,), sizes, (heads, length, size) = strided(q), _sizes(q, k), held.shape[2:]
    if len(q) == len(spans):  # one token of each row
        sizes["QUERIES"] = _LEAST
    blocks, places = attention_plan.cached_blocks(
        tuple(map(tuple, spans.tolist())), heads, length, window, sizes["QUERIES"], q.device
    )
    held.view(2, -1, size).index_copy_(1, places, torch.stack([k, v]).flatten(1, 2))
    # As [positions, heads, d]. The later rows lie beyond the first one's last position.
    keys, values = held[:, 0].transpose(1, 2)
    return _attended(q, keys, values, blocks, scale, window, sizes)[0]


def _attended(
    q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, scale: float, window: int, sizes: Any
) -> tuple[Tensor, Tensor]:
    """The result, and log₂ of each softmax's sum."""
    out, log_sums = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    arguments = q, k, v, *_strides(q, k, v), scale, window, out, log_sums
    launch(_attend, (len(blocks), q.shape[1]), blocks, *arguments, **sizes)
    return out, log_sums


def _sizes(q: Tensor, k: Tensor) -> dict[str, int]:
    """Blocks of at most 16 kB, so that a kernel fits the 99 kB of the smallest shared memory."""
    _, heads, size = q.shape
    lanes = max(_LEAST, triton.next_power_of_2(size))
    block = max(_LEAST, min(128, (1 << 14) // lanes) // q.dtype.itemsize)
    shape = {"HEADS": heads, "GROUP": heads // k.shape[1], "SIZE": size, "LANES": lanes}
    return shape | {"QUERIES": block, "KEYS": block, "num_stages": 2}


def _strides(*tensors: Tensor) -> list[int]:
    return [stride for x in tensors for stride in x.stride()[:2]]


@triton.jit(do_not_specialize=["window"])
def _attend(
    blocks, qs, ks, vs, q_token, q_head, k_token, k_head, v_token, v_head, scale,
    window, outs, log_sums,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    block, head = blocks + 9 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    tokens, stop = tl.load(block) + tl.arange(0, QUERIES), tl.load(block + 1)
    own_keys = tl.load(block + 2) + tl.arange(0, QUERIES)
    q = _read(qs + head * q_head, q_token, tokens, stop, SIZE, LANES)
    # A window may hide a whole block. These starts then give no NaN, and fade at the first key.
    top, total = tl.full([QUERIES], -1e30, tl.float32), tl.full([QUERIES], 1.0, tl.float32)
    out = tl.zeros([QUERIES, LANES], tl.float32)
    for part in range(3):
        low, high = tl.load(block + 3 + 2 * part), tl.load(block + 4 + 2 * part)
        for start in range(low, high, KEYS):
            keys = start + tl.arange(0, KEYS)
            k = _read(ks + head // GROUP * k_head, k_token, keys, high, SIZE, LANES)
            v = _read(vs + head // GROUP * v_head, v_token, keys, high, SIZE, LANES)
            back = own_keys[:, None] - keys[None, :]
            scores = _scores(q, k, scale, (keys < high)[None, :] & (back >= 0) & (back < window))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            out = out * fading[:, None] + _product(weights, v)
            top, total = new_top, total * fading + tl.sum(weights, 1)
    pointers, inside = _tile(outs + head * SIZE, HEADS * SIZE, tokens, stop, SIZE, LANES)
    tl.store(pointers, out / total[:, None], inside)
    tl.store(log_sums + tokens * HEADS + head, top + tl.log2(total), tokens < stop)


@triton.jit
def _d_queries(
    blocks, qs, ks, vs, q_token, q_head, k_token, k_head, v_token, v_head, scale,
    d_outs, log_sums, offsets, outs, dqs,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Also leaves rowsum(dO ∘ O) in `offsets`, for `_d_keys`."""
    block, head = blocks + 9 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    tokens, stop = tl.load(block) + tl.arange(0, QUERIES), tl.load(block + 1)
    q = _read(qs + head * q_head, q_token, tokens, stop, SIZE, LANES)
    out = _read(outs + head * SIZE, HEADS * SIZE, tokens, stop, SIZE, LANES)
    d_out = _read(d_outs + head * SIZE, HEADS * SIZE, tokens, stop, SIZE, LANES)
    offset = tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(offsets + tokens * HEADS + head, offset, tokens < stop)
    log_sum = tl.load(log_sums + tokens * HEADS + head, tokens < stop, 0.0)
    dq = tl.zeros([QUERIES, LANES], tl.float32)
    for part in range(3):
        low, high = tl.load(block + 3 + 2 * part), tl.load(block + 4 + 2 * part)
        for start in range(low, high, KEYS):
            keys = start + tl.arange(0, KEYS)
            k = _read(ks + head // GROUP * k_head, k_token, keys, high, SIZE, LANES)
            v = _read(vs + head // GROUP * v_head, v_token, keys, high, SIZE, LANES)
            seen = (keys < high)[None, :] & (keys[None, :] <= tokens[:, None])
            weights = tl.exp2(_scores(q, k, scale, seen) - log_sum[:, None])
            dq += _product(weights * (_product(d_out, tl.trans(v)) - offset[:, None]), k)
    pointers, inside = _tile(dqs + head * SIZE, HEADS * SIZE, tokens, stop, SIZE, LANES)
    tl.store(pointers, dq * scale, inside)


@triton.jit
def _d_keys(
    blocks, qs, ks, vs, q_token, q_head, k_token, k_head, v_token, v_head, scale,
    d_outs, log_sums, offsets, dks, dvs,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Scores are [keys, queries] here. Programs that share keys add to the same float32 sums."""
    block, key_head = blocks + 4 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    keys, stop = tl.load(block) + tl.arange(0, KEYS), tl.load(block + 1)
    low, high = tl.load(block + 2), tl.load(block + 3)
    k = _read(ks + key_head * k_head, k_token, keys, stop, SIZE, LANES)
    v = _read(vs + key_head * v_head, v_token, keys, stop, SIZE, LANES)
    dk, dv = tl.zeros([KEYS, LANES], tl.float32), tl.zeros([KEYS, LANES], tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        for start in range(low, high, QUERIES):
            tokens = start + tl.arange(0, QUERIES)
            q = _read(qs + head * q_head, q_token, tokens, high, SIZE, LANES)
            d_out = _read(d_outs + head * SIZE, HEADS * SIZE, tokens, high, SIZE, LANES)
            log_sum = tl.load(log_sums + tokens * HEADS + head, tokens < high, 0.0)
            offset = tl.load(offsets + tokens * HEADS + head, tokens < high, 0.0)
            seen = (keys < stop)[:, None] & (keys[:, None] <= tokens[None, :])
            weights = tl.exp2(_scores(k, q, scale, seen) - log_sum[None, :])
            dv += _product(weights, d_out)
            dk += _product(weights * (_product(v, tl.trans(d_out)) - offset[None, :]), q)
    places, inside = _tile(key_head * SIZE, HEADS // GROUP * SIZE, keys, stop, SIZE, LANES)
    tl.atomic_add(dks + places, dk * scale, inside, sem="relaxed")
    tl.atomic_add(dvs + places, dv, inside, sem="relaxed")


@triton.jit
def _tile(first, stride, tokens, stop, SIZE: tl.constexpr, LANES: tl.constexpr):
    """Where [tokens, LANES] of one head are, and which of them exist."""
    columns = tl.arange(0, LANES)[None, :]
    inside = (tokens < stop)[:, None] & (columns < SIZE)
    return first + tokens.to(tl.int64)[:, None] * stride + columns, inside


@triton.jit
def _read(first, stride, tokens, stop, SIZE: tl.constexpr, LANES: tl.constexpr):
    pointers, inside = _tile(first, stride, tokens, stop, SIZE, LANES)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _scores(left, right, scale, seen):
    """As exponents of 2."""
    return tl.where(seen, _product(left, tl.trans(right)) * (scale * _LOG2_E), -float("inf"))


@triton.jit
def _product(left, right):
    """In the dtype of `right`, summed in float32. By default float32 would be cut to 10 bits."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")
