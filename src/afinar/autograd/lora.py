"""A frozen linear layer with LoRA updates, as one operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from afinar.autograd.frozen import Frozen, as_frozen


def lora_linear(
    x: Tensor,
    weight: Tensor | Frozen,
    factors: Sequence[tuple[Tensor, Tensor]] = (),
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> Tensor:
    """x·Wᵀ + scale·dropout(x)·Aᵀ·Bᵀ for x of [tokens, inputs] and a frozen W.

    W may stack several projections of the same input, such as Q, K and V. `factors` then has a
    pair (A of [rank, inputs], B of [outputs, rank]) for each, in order; or none at all.
    """
    a = (torch.cat([a for a, _ in factors]) * scale).to(x.dtype) if factors else None
    bs = [b.to(x.dtype) for _, b in factors]
    dropped = torch.nn.functional.dropout(x, dropout) if dropout and factors else None
    result: Tensor = _LoraLinear.apply(x, as_frozen(weight), dropped, a, *bs)
    return result


class _LoraLinear(torch.autograd.Function):
    """With h = x·Aᵀ and y = x·Wᵀ + h·Bᵀ, and g = dy·B:

    dB = dyᵀ·h,  dA = gᵀ·x,  dx = dy·W + g·A.

    The updates are added in place, so no second tensor of y's or x's size is made. With dropout,
    `dropped` takes x's place beside A.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Frozen, dropped: Tensor | None, a: Tensor, *bs: Tensor
    ) -> Tensor:
        ctx.weight = weight
        y = weight.forward(x)
        if not bs:
            return y
        x = x if dropped is None else dropped
        h = x @ a.T
        for y_part, h_part, b in zip(_by_output(y, bs), _by_rank(h, bs), bs, strict=True):
            y_part.addmm_(h_part, b.T)
        ctx.save_for_backward(x, h, a, *bs)
        ctx.drops = dropped is not None
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = ctx.weight.backward(dy) if ctx.needs_input_grad[0] else None
        if not (saved := ctx.saved_tensors):
            return dx, None, None, None
        x, h, a, *bs = saved
        dys = _by_output(dy, bs)
        g = torch.cat([part @ b for part, b in zip(dys, bs, strict=True)], dim=1)
        dbs = [(h_part.T @ part).T for part, h_part in zip(dys, _by_rank(h, bs), strict=True)]
        if dx is not None and not ctx.drops:
            dx.addmm_(g, a)
        d_dropped = g @ a if ctx.drops and dx is not None else None
        return dx, None, d_dropped, g.T @ x if ctx.needs_input_grad[3] else None, *dbs


def _by_output(matrix: Tensor, bs: Sequence[Tensor]) -> Sequence[Tensor]:
    return matrix.split_with_sizes([b.shape[0] for b in bs], dim=1)


def _by_rank(matrix: Tensor, bs: Sequence[Tensor]) -> Sequence[Tensor]:
    return matrix.split_with_sizes([b.shape[1] for b in bs], dim=1)
