"""Starting a forward pass in the middle of a model, from hidden states that were kept."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from afinar import checkpoint
from afinar.nn.loading import to_torch


class Chain:
    """Watches whether the hidden state is all that each layer hands to the next.

    It is not where layers return more, or share a cache or a dict, as Gemma 3n's do.
    """

    def __init__(self, layers: Sequence[Module]) -> None:
        self.is_plain = True
        for layer in layers:
            layer.register_forward_hook(self._note, with_kwargs=True)

    def _note(self, _: Module, given: tuple[Any, ...], named: dict[str, Any], result: Any) -> None:
        keeps_form = bool(given) and isinstance(result, Tensor) and result.shape == given[0].shape
        self.is_plain &= keeps_form and is_constant((*given, *named.values()))


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, Tensor | bool | int | float | str | None)


def skip(layers: Sequence[Module]) -> None:
    """Each gives a new tensor, so that `restore` overwrites nothing that the model still holds."""
    for layer in layers:
        layer.forward = lambda hidden, *_, **__: torch.zeros_like(hidden)


def restore(waiting: Sequence[Tensor], states: Sequence[checkpoint.Tensor]) -> None:
    """Put the kept states into the inputs that wait at the first layer that was not skipped."""
    for hidden, kept in zip(waiting, states, strict=True):
        hidden.copy_(to_torch(kept, torch.float32))
