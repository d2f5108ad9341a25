"""A frozen linear layer with LoRA updates, as one operation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from afinar.kernels.backends import backend_for
from afinar.kernels.frozen import Frozen, as_frozen
from afinar.kernels.tape import taped


def linear(x: Tensor, weight: Tensor | Frozen) -> Tensor:
    """x·Wᵀ, for x of [tokens, inputs] and a frozen W of [outputs, inputs].

    The gradient is dy·W, so the tape keeps nothing for it.
    """
    return _linear(x, as_frozen(weight))


def lora_linear(
    x: Tensor,
    weight: Tensor | Frozen,
    factors: Sequence[tuple[Tensor, Tensor]],
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> Tensor:
    """x·Wᵀ + scale·dropout(x)·Aᵀ·Bᵀ (Hu et al., "LoRA", 2021).

    x is [tokens, inputs], and the frozen W is [outputs, inputs]. W may stack several projections of
    the same input, such as Q, K and V. `factors` has a pair (A of [rank, inputs], B of [outputs,
    rank]) for each, in order. A rank may be 0.
    """
    return prepared_lora_linear(x, as_frozen(weight), factors, scale)(x, dropout)


def prepared_lora_linear(
    like: Tensor, weight: Frozen, factors: Sequence[tuple[Tensor, Tensor]], scale: float
) -> Callable[[Tensor, float], Tensor]:
    """`lora_linear` of x and the dropout. It serves until the factors change."""
    widths = [len(b) for _, b in factors]
    if sum(widths) != weight.outputs or any(
        a.shape != (b.shape[1], *like.shape[1:]) for a, b in factors
    ):
        shapes = [(list(a.shape), list(b.shape)) for a, b in factors]
        raise ValueError(
            f"{shapes} are no factors from {list(like.shape)} to {weight.outputs} outputs"
        )
    backend = backend_for(like, widths=[like.shape[1], *widths])
    rank = max(len(a) for a, _ in factors)
    pairs = [_padded(a, b, rank + -rank % backend.multiple) for a, b in factors]
    a, b = (torch.cat(each) if len(each) > 1 else each[0] for each in zip(*pairs, strict=True))
    a, b = (a * scale).to(like.dtype), b.to(like.dtype)
    if not torch.is_grad_enabled():  # the forward kernel reads both turned
        a, b = a.T.contiguous().T, b.T.contiguous().T

    def call(x: Tensor, dropout: float) -> Tensor:
        dropped = functional.dropout(x, dropout) if dropout else None
        return backend.lora_linear(x, weight, a, b, widths, dropped)

    return call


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


_linear = taped(_Linear)
