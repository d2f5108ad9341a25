"""A frozen linear layer with LoRA updates, as one operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from afinar.autograd.cpu import fits_kernels, rounded_up
from afinar.autograd.frozen import Frozen, as_frozen
from afinar.autograd.lora_kernels import FusedLoraLinear
from afinar.autograd.tiles import COLUMNS


def linear(x: Tensor, weight: Tensor | Frozen) -> Tensor:
    """x·Wᵀ for x of [tokens, inputs] and a frozen W. The tape keeps nothing for it."""
    result: Tensor = _Linear.apply(x, as_frozen(weight))
    return result


def lora_linear(
    x: Tensor,
    weight: Tensor | Frozen,
    factors: Sequence[tuple[Tensor, Tensor]],
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> Tensor:
    """x·Wᵀ + scale·dropout(x)·Aᵀ·Bᵀ for x of [tokens, inputs] and a frozen W.

    W may stack several projections of the same input, such as Q, K and V. `factors` has a pair
    (A of [rank, inputs], B of [outputs, rank]) for each, in order. A rank may be 0.
    """
    weight, widths = as_frozen(weight), [len(b) for _, b in factors]
    if sum(widths) != weight.outputs or any(
        a.shape != (b.shape[1], *x.shape[1:]) for a, b in factors
    ):
        shapes = [(list(a.shape), list(b.shape)) for a, b in factors]
        raise ValueError(
            f"{shapes} are no factors from {list(x.shape)} to {weight.outputs} outputs"
        )
    fused = not dropout and fits_kernels(x, x.shape[1], *widths)
    rank = rounded_up(max(len(a) for a, _ in factors), COLUMNS if fused else 1)
    pairs = [_padded(a, b, rank) for a, b in factors]
    a, b = (torch.cat(each) if len(each) > 1 else each[0] for each in zip(*pairs, strict=True))
    inputs = x, weight, (a * scale).to(x.dtype), b.to(x.dtype), widths
    dropped = functional.dropout(x, dropout) if dropout else None
    result: Tensor = (
        FusedLoraLinear.apply(*inputs) if fused else _LoraLinear.apply(*inputs, dropped)
    )
    return result


def _padded(a: Tensor, b: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    more = rank - len(a)
    return (functional.pad(a, (0, 0, 0, more)), functional.pad(b, (0, more))) if more else (a, b)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Frozen) -> Tensor:
        ctx.weight = weight
        return weight.forward(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.weight.backward(dy), None


class _LoraLinear(torch.autograd.Function):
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
