"""A frozen linear layer and its LoRA updates."""

from typing import Any

import torch
from torch import Tensor

from afinar.kernels.frozen import Frozen


class LoraLinear(torch.autograd.Function):
    """With h = x·Aᵀ and y = x·Wᵀ + h·Bᵀ, and g = dy·B:

    dB = dyᵀ·h,  dA = gᵀ·x,  dx = dy·W + g·A.

    A is [projections × rank, inputs] and B is [outputs, rank]. The updates are added in place, so
    no second tensor of y's or x's size is made. With dropout, `dropped` takes x's place beside A.
    """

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
        y, seen = weight.forward(x), x if dropped is None else dropped
        h = seen @ a.T
        parts = y.split(widths, 1), h.chunk(len(widths), 1), b.split(widths)
        for y_part, h_part, b_part in zip(*parts, strict=True):
            y_part.addmm_(h_part, b_part.T)
        ctx.save_for_backward(seen, h, a, b)
        ctx.weight, ctx.widths, ctx.drops = weight, widths, dropped is not None
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        seen, h, a, b = ctx.saved_tensors
        dys, hs, bs = dy.split(ctx.widths, 1), h.chunk(len(ctx.widths), 1), b.split(ctx.widths)
        g = torch.cat([part @ b_part for part, b_part in zip(dys, bs, strict=True)], dim=1)
        db = torch.cat([h_part.T @ part for part, h_part in zip(dys, hs, strict=True)], dim=1).T
        dx = d_dropped = None
        if ctx.needs_input_grad[0]:
            dx = ctx.weight.backward(dy)
            if ctx.drops:
                d_dropped = g @ a
            else:
                dx.addmm_(g, a)
        return dx, None, g.T @ seen, db, None, d_dropped
