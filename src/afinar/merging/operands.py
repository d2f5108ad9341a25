"""What a merge method is given for one tensor, and the arithmetic that most methods share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from afinar.checkpoint import Array, Reader, Tensor
from afinar.checkpoint.dtypes import promote
from afinar.checkpoint.jit import kernel

Parameters = Mapping[str, Any]


@dataclass(frozen=True)
class Operands:
    """Tensors of one shape, and the parameters that apply to them."""

    models: Sequence[Tensor]
    base: Tensor | None
    own: Sequence[Parameters]
    """Each model's parameters, such as its weight."""
    shared: Parameters
    stream: str
    """Names the random numbers: the seed, the tensor, and the place in a tree of merges."""

    @property
    def weights(self) -> Array:
        return np.array([parameters["weight"] for parameters in self.own], np.float64)

    @property
    def origin(self) -> Tensor:
        """The base, for a method whose row in the table requires one."""
        assert self.base is not None
        return self.base

    @property
    def deltas(self) -> list[Tensor]:
        """Each model's change from the base; the models themselves if there is none."""
        if self.base is None:
            return [replace(model, read=model.values) for model in self.models]
        return [_difference(model, self.base) for model in self.models]

    def result(self, read: Reader, label: str) -> Tensor:
        inputs = [*self.models, self.base] if self.base else self.models
        return Tensor(inputs[0].shape, promote(*(tensor.dtype for tensor in inputs)), read, label)


def _difference(model: Tensor, base: Tensor) -> Tensor:
    return replace(model, read=lambda rows: model.values(rows) - base.values(rows))


def weighted_sum(tensors: Sequence[Tensor], weights: Callable[[], Array]) -> Reader:
    """The weights come from a function, since many methods get them from a pass over the data."""
    precision = np.result_type(np.float32, promote(*(tensor.dtype for tensor in tensors)))

    def read(rows: slice) -> Array:
        factors = weights().astype(precision)
        total = np.multiply(tensors[0].values(rows), factors[0])
        for tensor, factor in zip(tensors[1:], factors[1:], strict=True):
            add_scaled(total.ravel(), factor, tensor.values(rows).ravel())
        return np.asarray(total)

    return read


@kernel
def add_scaled(total: Array, factor: float, values: Array) -> None:
    for i in range(total.size):
        total[i] += factor * values[i]
