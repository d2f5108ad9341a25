"""Calling an operation with or without autograd's tape."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _NoTape:
    """Stands in for the context of a backward pass that autograd will never run."""

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors


def taped(operation: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`operation.apply`, which costs more than one token's kernel does, only where it is needed."""

    def call(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            return operation.apply(*arguments)
        return operation.forward(_NoTape(), *arguments)

    return call


@torch.no_grad()
def rehearse(operation: type[torch.autograd.Function], *arguments: Any) -> None:
    """Run it forward and backward, off the tape, so that all its kernels are built."""
    context = _NoTape()
    operation.backward(context, operation.forward(context, *arguments))
