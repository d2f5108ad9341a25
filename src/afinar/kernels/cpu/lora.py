"""LoRA's thin matrix multiplications as two kernels. plain/lora.py derives the formulas.

Each does little arithmetic for the memory that it reads, so all of them are done on a few
tokens while those are in the cache. The rank and every width are multiples of 16.
"""

from itertools import accumulate
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.checkpoint import Array
from afinar.kernels.cpu.launch import arrays, parallel_kernel, shares
from afinar.kernels.cpu.tiles import multiply
from afinar.kernels.frozen import Frozen

_TOKENS = 24


class FusedLoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Frozen,
        a: Tensor,
        b: Tensor,
        widths: list[int],
        dropped: Tensor | None,
    ) -> Tensor:
        count = x.shape[0]
        y, h = weight.forward(x).contiguous(), x.new_empty(count, a.shape[0])
        seen = x if dropped is None else dropped
        ctx.weight, ctx.edges = weight, (shares(count, count), np.array([0, *accumulate(widths)]))
        ctx.drops = dropped is not None
        _forward(*ctx.edges, *arrays(a.T, b.T, seen, h, y))
        ctx.save_for_backward(a, b, seen, h)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b, seen, h = ctx.saved_tensors
        dx, d_dropped, d_seen = None, None, seen.new_empty(0, 0)
        if ctx.needs_input_grad[0]:
            dx = d_seen = ctx.weight.backward(dy).contiguous()
            if ctx.drops:
                d_dropped = d_seen = torch.zeros_like(dx)
        threads = len(ctx.edges[0]) - 1
        da, db = a.new_zeros(threads, *a.shape), b.new_zeros(threads, *b.shape[::-1])
        _backward(*ctx.edges, *arrays(a, b, seen, h, dy, d_seen, da, db))
        return dx, None, da.sum(0), db.sum(0).T, None, d_dropped


@parallel_kernel
def _forward(
    tokens: Array, outputs: Array, a_turned: Array, b_turned: Array, x: Array, h: Array, y: Array
) -> None:
    """`tokens` has the edges of each thread's share, and `outputs` those of each projection."""
    rank = len(b_turned)
    for share in numba.prange(len(tokens) - 1):
        for first in range(tokens[share], tokens[share + 1], _TOKENS):
            block = slice(first, min(first + _TOKENS, tokens[share + 1]))
            multiply(x[block], a_turned, h[block], False)
            for i in range(len(outputs) - 1):
                own, ranks = slice(outputs[i], outputs[i + 1]), slice(i * rank, (i + 1) * rank)
                multiply(h[block, ranks], b_turned[:, own], y[block, own], True)


@parallel_kernel
def _backward(
    tokens: Array,
    outputs: Array,
    a: Array,
    b: Array,
    x: Array,
    h: Array,
    dy: Array,
    dx: Array,
    da: Array,
    db_turned: Array,
) -> None:
    """Each thread sums its tokens' gradients of A and Bᵀ apart. `dx` may be empty."""
    rank = b.shape[1]
    for share in numba.prange(len(tokens) - 1):
        room = np.empty((_TOKENS, len(a)), np.float32)
        for first in range(tokens[share], tokens[share + 1], _TOKENS):
            block = slice(first, min(first + _TOKENS, tokens[share + 1]))
            g = room[: len(x[block])]
            for i in range(len(outputs) - 1):
                own, ranks = slice(outputs[i], outputs[i + 1]), slice(i * rank, (i + 1) * rank)
                multiply(dy[block, own], b[own], g[:, ranks], False)
                multiply(h[block, ranks].T, dy[block, own], db_turned[share, :, own], True)
            multiply(g.T, x[block], da[share], True)
            if dx.size:
                multiply(g, a, dx[block], True)
