"""A model's decoder layers as functions of their hidden state, to be called in any order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from afinar.calibration.layered import Layered
from afinar.calibration.skipping import is_constant
from afinar.errors import InputError

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Unchained:
    """The model's own code runs with its layers skipped, which shows what each would be given.

    A window is named by its index. Hidden states are [1, tokens, width].
    """

    def __init__(self, layered: Layered, windows: Sequence[Tensor], name: str) -> None:
        self._layered, self._windows, self._name = layered, windows, name
        self.layers = layered.stages[1:]
        self._forwards: dict[Module, Callable[..., Tensor]] = {}
        self._arguments: dict[tuple[Module, int], _Arguments] = {}
        self._window = 0
        self._hidden: Tensor | None = None
        self._last: Tensor | None = None
        for layer in self.layers:
            self._forwards[layer], layer.forward = layer.forward, partial(self._skip, layer)
        layered.head.register_forward_pre_hook(self._at_the_head)

    def embedded(self) -> list[Tensor]:
        """What each window brings to the first layer."""
        found = []
        for window in range(len(self._windows)):
            try:
                self._run(window, None)
            except _Embedded as stop:
                found.append(stop.args[0])
        return found

    def through(self, layer: Module, window: int, hidden: Tensor) -> Tensor:
        self._layered.load(layer)
        given, named = self._arguments[layer, window]
        return self._forwards[layer](hidden, *given, **named)

    def logits(self, window: int, hidden: Tensor) -> Tensor:
        """From the last layer's output."""
        return self._run(window, hidden)

    def _run(self, window: int, last: Tensor | None) -> Tensor:
        self._window, self._hidden, self._last = window, None, last
        try:
            return self._layered.run(self._windows[window])
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise self._refusal() from error  # it expects more of a layer than one tensor

    def _skip(self, layer: Module, *given: Any, **named: Any) -> Tensor:
        is_chained = given and (layer is self.layers[0] or given[0] is self._hidden)
        if not (is_chained and is_constant((*given, *named.values()))):
            raise self._refusal()
        self._arguments[layer, self._window], self._hidden = (given[1:], named), given[0]
        return given[0] if self._last is None or layer is not self.layers[-1] else self._last

    def _at_the_head(self, head: Module, _: object) -> None:
        if self._last is None:
            raise _Embedded(self._hidden)
        self._layered.load(head)

    def _refusal(self) -> InputError:
        return InputError(
            f"{self._name} cannot be refined: its layers hand on more than a hidden state. "
            "Leave out --refine."
        )


class _Embedded(Exception):
    """Ends a run that needs no logits."""
