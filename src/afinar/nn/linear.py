"""Frozen linear layers, with their adapters."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from afinar.autograd.lora import linear, prepared_lora_linear
from afinar.autograd.quantized import Nf4Weight
from afinar.kernels.frozen import Dense, Frozen
from afinar.nn.lora import Update


class AdaptedLinear(torch.nn.Module):
    """One or several projections of the same input, stacked, each with its update or none."""

    def __init__(
        self,
        frozen: Frozen,
        bias: Tensor | None,
        widths: Sequence[int],
        updates: Sequence[Update | None],
    ) -> None:
        super().__init__()
        self.frozen, self.bias, self.widths, self.updates = frozen, bias, widths, list(updates)
        self._prepared: dict[torch.dtype, Callable[[Tensor, float], Tensor]] = {}
        """For generation, where stacking the factors again would cost as much as using them."""

    def train(self, mode: bool = True) -> Self:
        """A network that is being trained changes its mode before each time that it writes."""
        self._prepared.clear()
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        """From [tokens, inputs] to [tokens, all the projections' outputs]."""
        y = self._adapted(x) if any(self.updates) else linear(x, self.frozen)
        return y if self.bias is None else y.add_(self.bias)

    def _adapted(self, x: Tensor) -> Tensor:
        first = next(filter(None, self.updates))
        prepared = self._prepared if torch.is_inference_mode_enabled() else {}
        if x.dtype not in prepared:
            factors = [self._factors(i, first) for i in range(len(self.updates))]
            prepared[x.dtype] = prepared_lora_linear(x, self.frozen, factors, first.scale)
        y = prepared[x.dtype](x, first.dropout if self.training else 0.0)
        if any(update and update.magnitude is not None for update in self.updates):
            y = y * torch.cat([self._gain(i, x) for i in range(len(self.updates))]).to(x.dtype)
        return y

    def _factors(self, index: int, first: Update) -> tuple[Tensor, Tensor]:
        """A projection's A and B for the first update's scale. With no update their rank is 0."""
        update = self.updates[index]
        if update is None:
            return first.lora_A.detach()[:0], first.lora_B.new_empty(self.widths[index], 0)
        a = update.lora_A
        return a if update.scale == first.scale else a * (update.scale / first.scale), update.lora_B

    def _gain(self, index: int, like: Tensor) -> Tensor:
        update = self.updates[index]
        if update is None or update.magnitude is None:
            return like.new_ones(self.widths[index])
        return update.gain(lambda a: self.frozen.forward(a.to(like)).split(self.widths, 1)[index])


class SwappedLinear(AdaptedLinear):
    """Takes the place of one linear layer in a transformers module."""

    def __init__(
        self, old: Any, frozen: Frozen, update: Update | None, read: Callable[[], Tensor]
    ) -> None:
        """`read` gives the old layer's weight again."""
        super().__init__(frozen, old.bias, [frozen.outputs], [update])
        self.out_features = frozen.outputs
        self.in_features = old.weight.numel() // frozen.outputs
        self._read, self._is_linear = read, isinstance(old, torch.nn.Linear)
        self._dtype = old.weight.dtype

    def forward(self, x: Tensor) -> Tensor:
        rows, device = x.reshape(-1, x.shape[-1]), x.device.type
        if not len(rows):  # an expert that no token chose
            return x.new_empty(*x.shape[:-1], self.out_features)
        if device != "meta" and torch.is_autocast_enabled(device):
            rows = rows.to(torch.get_autocast_dtype(device))
        return super().forward(rows).view(*x.shape[:-1], -1)

    @property
    def weight(self) -> Tensor:
        """Some models, such as Mamba, multiply by a layer's weight without calling the layer."""
        if isinstance(self.frozen, Nf4Weight):
            weight = self.frozen.decode(self._dtype)
        elif isinstance(self.frozen, Dense):
            weight = self.frozen.weight
        else:
            return self._exact
        return weight if self._is_linear else weight.T

    @cached_property
    def _exact(self) -> Tensor:
        return self._read()


def with_update(update: Update, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook that adapts a layer which cannot be swapped."""
    x, bias = inputs[0], 0 if layer.bias is None else layer.bias
    y: Tensor = output + update(x)
    if update.magnitude is None:
        return y
    gain = update.gain(lambda a: layer.forward(a.to(x.dtype)) - bias)
    scaled: Tensor = (y - bias) * gain.to(y.dtype) + bias
    return scaled


def adapt_parameter(module: Any, key: str, update: Update) -> None:
    """While the module runs, it finds W + scale·B·A in the place of one of its parameters.

    That serves a router, whose product is inside its own code, and experts that are not swapped.
    """

    def shadow(*_: Any) -> None:
        weight, change = module._parameters[key], update.lora_B @ (update.lora_A * update.scale)
        is_across = getattr(module, "is_transposed", False)
        vars(module)[key] = weight + (change.mT if is_across else change).to(weight.dtype)

    def restore(*_: Any) -> None:
        vars(module).pop(key, None)

    module.register_forward_pre_hook(shadow)
    module.register_forward_hook(restore, always_call=True)
