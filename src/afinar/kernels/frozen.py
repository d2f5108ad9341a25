"""Weights that are not trained, and so may be stored in whatever form multiplies fastest."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Frozen(Protocol):
    """A matrix W of [outputs, inputs]. Both products return a new tensor."""

    @property
    def outputs(self) -> int: ...

    def forward(self, x: Tensor) -> Tensor:
        """x·Wᵀ for x of [tokens, inputs]."""

    def backward(self, grad: Tensor) -> Tensor:
        """grad·W for grad of [tokens, outputs]."""


@dataclass(frozen=True)
class Dense:
    weight: Tensor

    @property
    def outputs(self) -> int:
        return len(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight.T

    def backward(self, grad: Tensor) -> Tensor:
        return grad @ self.weight


def as_frozen(weight: Tensor | Frozen) -> Frozen:
    if not isinstance(weight, Tensor):
        return weight
    if weight.requires_grad:
        raise ValueError("this operation gives its weight no gradient: pass weight.detach()")
    return Dense(weight)
