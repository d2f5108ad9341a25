"""A frozen linear layer with LoRA updates, as one operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from afinar.autograd.frozen import Frozen


def lora_linear(
    x: Tensor, weight: Frozen, factors: Sequence[tuple[Tensor, Tensor]], scale: float
) -> Tensor:
    """x·Wᵀ + scale·x·Aᵀ·Bᵀ for x of [tokens, inputs].

    W may stack several projections of the same input, such as Q, K and V. `factors` then has a
    pair (A of [rank, inputs], B of [outputs, rank]) for each, in order; or none at all.
    """
    flat = [factor for pair in factors for factor in pair]
    result: Tensor = _LoraLinear.apply(x, weight, scale, *flat)
    return result


class _LoraLinear(torch.autograd.Function):
    """With h = scale·x·Aᵀ and y = x·Wᵀ + h·Bᵀ, and g = scale·dy·B:

    dB = dyᵀ·h,  dA = gᵀ·x,  dx = dy·W + g·A.

    The updates are added in place, so no second tensor of y's or x's size is made.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Frozen, scale: float, *flat: Tensor) -> Tensor:
        ctx.weight, ctx.scale = weight, scale
        y = weight.forward(x)
        if not flat:
            return y
        a, bs = torch.cat(flat[::2]).to(x.dtype), [b.to(x.dtype) for b in flat[1::2]]
        h = (x @ a.T).mul_(scale)
        for y_part, h_part, b in zip(_by_output(y, bs), _by_rank(h, bs), bs, strict=True):
            y_part.addmm_(h_part, b.T)
        ctx.save_for_backward(x, h, a, *bs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = ctx.weight.backward(dy) if ctx.needs_input_grad[0] else None
        if not (saved := ctx.saved_tensors):
            return dx, None, None
        x, h, a, *bs = saved
        dys = _by_output(dy, bs)
        g = torch.cat([part @ b for part, b in zip(dys, bs, strict=True)], dim=1).mul_(ctx.scale)
        das = (g.T @ x).split([b.shape[1] for b in bs])
        dbs = [(h_part.T @ part).T for part, h_part in zip(dys, _by_rank(h, bs), strict=True)]
        if dx is not None:
            dx.addmm_(g, a)
        return dx, None, None, *(grad for pair in zip(das, dbs, strict=True) for grad in pair)


def _by_output(matrix: Tensor, bs: Sequence[Tensor]) -> Sequence[Tensor]:
    return matrix.split_with_sizes([b.shape[0] for b in bs], dim=1)


def _by_rank(matrix: Tensor, bs: Sequence[Tensor]) -> Sequence[Tensor]:
    return matrix.split_with_sizes([b.shape[1] for b in bs], dim=1)
