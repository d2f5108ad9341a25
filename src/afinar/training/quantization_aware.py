"""Training through a quantizer, with straight-through gradients (Bengio et al., 2013).

Whenever the trained weights have changed, they go through the very code of `afinar quantize`: an
adapter is folded, and each matrix is encoded and decoded. So the network runs what will be stored.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter

from afinar.adapters import low_rank
from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.scheduler import parallel_map
from afinar.errors import DivergenceError, InputError, refuse_any
from afinar.kernels.frozen import Dense
from afinar.nn.linear import AdaptedLinear
from afinar.nn.loading import stored_names, to_torch
from afinar.nn.lora import Lora, Update, is_transposed, linear_shapes
from afinar.nn.network import Network
from afinar.quantization import engine, planning
from afinar.quantization.dithering import dithered
from afinar.quantization.planning import Choice

_AT_ONCE = 16
"""So many matrices are rounded together, on all threads."""


@dataclass(frozen=True)
class Rounding:
    model: Checkpoint
    choices: Mapping[str, Choice]
    adapted: Mapping[str, tuple[str, bool]]
    """By layer: its weight's stored name, and whether that is [inputs, outputs]."""
    whole: Mapping[str, str]
    """The stored name of each parameter that is both trained and quantized."""

    @staticmethod
    def of(
        model: Checkpoint, kind: str, skeleton: Any, lora: Lora, whole: Collection[str]
    ) -> "Rounding":
        given, model = model, model if lora else model.astype(FLOAT32)  # as it will be written
        choices = planning.plan(model, planning.default_setting(kind)).choices
        stored, linears = stored_names(model, skeleton), linear_shapes(skeleton)
        weights = {name: f"{name}.weight" if name in linears else name for name in lora}
        refuse_any(
            [
                name
                for name, weight in (weights | {name: name for name in whole}).items()
                if weight not in stored
                or (stored[weight] in choices and name in lora and name not in linears)
            ],
            "--quantize-aware cannot train these, which are not stored as the model runs them",
            "Train an adapter whose --targets leave them out.",
        )
        adapted = {
            name: (stored[weight], is_transposed(skeleton, name))
            for name, weight in weights.items()
            if stored[weight] in choices
        }
        own = {name: stored[name] for name in whole if stored[name] in choices}
        starts = {n: dithered(given[n], choices[n]).astype(model[n].dtype) for n in own.values()}
        return Rounding(replace(model, tensors={**model, **starts}), choices, adapted, own)

    def frozen_model(self) -> Checkpoint:
        """What to build the network from: all is rounded but the weights that are trained whole."""
        names = self.choices.keys() - self.whole.values()
        rounded = {name: self._rounded(name, self.model[name]) for name in names}
        return replace(self.model, tensors={**self.model, **rounded})

    def install(self, network: Network, lora: Lora) -> None:
        targets = [*self._of_adapter(network, lora), *self._of_whole(network)]
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        seen = torch.empty(0)

        def refresh(*_: Any) -> None:
            """Optimizers, references and resuming all change weights in place, unannounced."""
            nonlocal seen
            with torch.no_grad():
                sums = torch.stack([each.view(torch.int32).sum() for each in trained]).cpu()
                for at in () if torch.equal(sums, seen) else range(0, len(targets), _AT_ONCE):
                    some = targets[at : at + _AT_ONCE]
                    found = _computed([target.rounded() for target in some])
                    for target, values in zip(some, found, strict=True):
                        target.put(values)
                seen = sums
            for target in targets:
                target.show()

        network.register_forward_pre_hook(refresh)

    def _rounded(self, name: str, tensor: Tensor) -> Tensor:
        encoded = engine.encode(tensor, self.choices[name], None)
        return encoded if encoded.encoding else replace(encoded, read=encoded.stored)

    def _of_adapter(self, network: Network, lora: Lora) -> list["_Target"]:
        """A layer's frozen weight becomes round(W + BA) − BA. With the update added back it is the
        stored weight, and LoRA's usual gradients are the straight-through ones."""
        places = {
            update: rows
            for layer in network.modules()
            if isinstance(layer, AdaptedLinear) and isinstance(layer.frozen, Dense)
            for update, rows in zip(
                layer.updates, layer.frozen.weight.split(list(layer.widths)), strict=True
            )
        }
        refuse_any(
            [name for name in self.adapted if lora[name] not in places],
            "--quantize-aware cannot adapt these, which are not plain linear layers",
            "Leave them out of --targets, or use --full.",
        )

        def rounded(name: str, across: bool, update: Update) -> Tensor:
            a, b = (_lazy(factor, name) for factor in (update.lora_A, update.lora_B))
            change = low_rank.Update(a, b, update.scale, across)
            folded = low_rank.updated(self.model[name], change)
            return self._rounded(name, dithered(folded, self.choices[name]))

        def put(across: bool, update: Update, values: torch.Tensor) -> None:
            values = (values.T if across else values).to(update.lora_A.device)
            places[update].copy_(values.addmm(update.lora_B, update.lora_A, alpha=-update.scale))

        return [
            _Target(partial(rounded, name, across, lora[layer]), partial(put, across, lora[layer]))
            for layer, (name, across) in self.adapted.items()
        ]

    def _of_whole(self, network: Network) -> list["_Target"]:
        """Each module that holds a parameter finds the rounded weight in its place."""
        holders: dict[Parameter, list[tuple[torch.nn.Module, str]]] = {}
        for module in network.modules():
            for key, parameter in module.named_parameters(recurse=False):
                holders.setdefault(parameter, []).append((module, key))

        def target(name: str, parameter: Parameter) -> _Target:
            values, dtype = torch.empty_like(parameter), self.model[name].dtype

            def show() -> None:
                shown = _StraightThrough.apply(parameter, values)  # type: ignore[no-untyped-call]
                for module, key in holders[parameter]:
                    vars(module)[key] = shown

            return _Target(
                lambda: self._rounded(name, _lazy(parameter, name).astype(dtype)),
                values.copy_,
                show,
            )

        return [
            target(name, network.get_parameter(f"module.{parameter}"))
            for parameter, name in self.whole.items()
        ]


@dataclass(frozen=True)
class _Target:
    """One trained matrix in a network."""

    rounded: Callable[[], Tensor]
    put: Callable[[torch.Tensor], object]
    """Takes the rounded values."""
    show: Callable[[], None] = lambda: None
    """Runs before each forward pass."""


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
        return rounded.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def _lazy(parameter: torch.Tensor, name: str) -> Tensor:
    return Tensor.of(parameter.detach().cpu().numpy(), name)


def _computed(tensors: list[Tensor]) -> list[torch.Tensor]:
    try:
        return parallel_map(partial(to_torch, dtype=torch.float32), tensors)
    except InputError as error:  # a NaN, or a value that the type cannot hold
        raise DivergenceError(f"Training diverged. {error} Try a lower --lr.") from None
