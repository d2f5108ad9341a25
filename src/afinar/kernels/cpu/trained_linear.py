"""A linear layer whose weight is trained, with all three of its products in int16.

The weight and its gradient stay float32. Each factor is rounded for its one product, to a relative
error of about 3e-4, which is a tenth of bfloat16's.
"""

from typing import Any

import torch
from torch import Tensor

from afinar.kernels.cpu.integers import pack, product
from afinar.kernels.cpu.outer_products import by_columns, outer_products

_FEWEST_TOKENS = 64  # with fewer, rounding the weight takes longer than it saves


def int16_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x·Wᵀ for x of [..., inputs] and W of [outputs, inputs]."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) < _FEWEST_TOKENS:
        return x @ weight.T
    y: Tensor = _Int16Linear.apply(rows, weight)
    return y.view(*x.shape[:-1], -1)


class _Int16Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, pack(weight, 16))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        dx = product(dy, by_columns(weight)) if ctx.needs_input_grad[0] else None
        return dx, outer_products(dy, x)
