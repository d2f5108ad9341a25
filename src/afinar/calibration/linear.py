"""What a walk through the model stops at."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from afinar.calibration.statistics import Inputs


@dataclass
class Linear:
    """A linear layer that is about to run."""

    name: str
    """Its weight's name in the checkpoint. For a tied head, that is the embedding's."""
    inputs: Inputs
    transposed: bool
    """Whether the checkpoint holds [inputs, outputs], as GPT-2's does."""
    is_head: bool
    _read: Callable[[], Tensor] = field(repr=False)
    expert: int | None = None
    """Its place in the tensor, where that is a stack of experts."""

    @property
    def key(self) -> str:
        """What tells it from the model's other matrices."""
        return key_of(self.name, self.expert)

    @cached_property
    def weight(self) -> Tensor:
        """float32 [outputs, inputs]. Assign a new tensor to it, and all that follows sees that."""
        return self._read().T if self.transposed else self._read()

    def regrouped(self, groups: tuple[int, int]) -> "Linear":
        """The same layer, with its inputs in the order of `views.regrouped`."""

        def moved(x: Tensor) -> Tensor:
            return x.reshape(*x.shape[:-1], *groups, -1).transpose(-3, -2).flatten(-3)

        windows, originals = map(moved, self.inputs.windows), map(moved, self.inputs.originals)
        inputs = replace(self.inputs, windows=list(windows), originals=list(originals))
        return replace(self, inputs=inputs, transposed=False, _read=lambda: moved(self.weight))


def key_of(name: str, expert: int | None) -> str:
    return name if expert is None else f"{name}[{expert}]"
