"""What a merge method is given for one tensor, and the arithmetic that most methods share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from afinar.checkpoint import Array, DType, Reader, Tensor
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT32, float_of, promote, widen
from afinar.checkpoint.jit import kernel
from afinar.errors import InputError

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
    def dtype(self) -> DType:
        return promote(*(tensor.dtype for tensor in (*self.models, self.base) if tensor))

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
        return [replace(m, read=partial(_difference, m, self.base)) for m in self.models]

    def tiles(self, rows: slice) -> tuple[Array, list[Array]]:
        """Some rows of the base and of every delta, in one precision, reading the base once."""
        base = self.origin.values(rows).astype(precision_for(self.dtype), copy=False)
        return base, [model.values(rows) - base for model in self.models]

    def result(self, read: Reader, label: str) -> Tensor:
        return Tensor(self.models[0].shape, self.dtype, read, label)


def precision_for(dtype: DType) -> DType:
    return promote(dtype, FLOAT32)


def normalised(weights: Array) -> Array:
    total = weights.sum()
    if abs(total) <= 1e-6 * np.abs(weights).sum():
        listed = ", ".join(f"{weight:g}" for weight in weights)
        raise InputError(f"The weights ({listed}) sum to 0, so they cannot be normalised.")
    return np.asarray(weights / total)


def weighted_sum(tensors: Sequence[Tensor], weights: Callable[[], Array]) -> Reader:
    """The weights come from a function, since many methods get them from a pass over the data."""
    precision = precision_for(promote(*(tensor.dtype for tensor in tensors)))

    def read(rows: slice) -> Array:
        factors = weights().astype(precision)
        total: Array = tensors[0].values(rows) * factors[0]
        for tensor, factor in zip(tensors[1:], factors[1:], strict=True):
            add_scaled(total.ravel(), factor, tensor.values(rows).ravel())
        return total

    return read


def _difference(model: Tensor, base: Tensor, rows: slice) -> Array:
    first, second = model.read(rows), base.read(rows)
    if first.dtype == second.dtype == BFLOAT16:  # the common case, in one pass and not three
        out = np.empty(first.shape, np.float32)
        first_bits, second_bits = (tile.view(np.uint16).ravel() for tile in (first, second))
        if not _subtract_bfloat16(first_bits, second_bits, out.ravel()):
            return out
    return np.asarray(_widened(model, first, rows) - _widened(base, second, rows))


def _widened(tensor: Tensor, tile: Array, rows: slice) -> Array:
    values, not_finite = widen(tile)
    return tensor.values(rows) if not_finite else values  # which raises, naming the tensor


@kernel
def _subtract_bfloat16(first: Array, second: Array, out: Array) -> bool:
    """Tells whether any difference is not finite."""
    trouble = False
    for i in range(out.size):
        out[i] = float_of(np.uint32(first[i]) << 16) - float_of(np.uint32(second[i]) << 16)
        trouble |= not abs(out[i]) < np.inf
    return trouble


@kernel
def add_scaled(total: Array, factor: float, values: Array) -> None:
    for i in range(total.size):
        total[i] += factor * values[i]
