"""What a merge method is given for one tensor, and the arithmetic that most methods share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from afinar.checkpoint import Array, DType, Reader, Tensor
from afinar.checkpoint.dtypes import FLOAT32, for_kernel, promote, value_of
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
        return base, [_difference(model, self.origin, rows, base) for model in self.models]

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
        total = np.empty((rows.stop - rows.start, tensors[0].width), precision)
        for i, (tensor, factor) in enumerate(
            zip(tensors, weights().astype(precision), strict=True)
        ):
            if _accumulate(total.ravel(), factor, for_kernel(tensor.read(rows)).ravel(), i > 0):
                check_finite([tensor], rows)
        return total

    return read


def check_finite(tensors: Sequence[Tensor], rows: slice) -> None:
    """After a kernel met a NaN or an infinity: raise, naming the tensor that has one."""
    for tensor in tensors:
        tensor.values(rows)


def _difference(model: Tensor, base: Tensor, rows: slice, origin: Array | None = None) -> Array:
    """`origin` is those rows of the base, if they have been read."""
    first = for_kernel(model.read(rows))
    second = for_kernel(base.read(rows)) if origin is None else origin
    out = np.empty(first.shape, np.result_type(first, second, FLOAT32))
    if _subtract(first.ravel(), second.ravel(), out.ravel()):
        check_finite([model, base], rows)
    return out


@kernel
def _subtract(first: Array, second: Array, out: Array) -> bool:
    """Tells whether any difference is not finite."""
    trouble = np.int32(0)
    for i in range(out.size):
        out[i] = difference = value_of(first[i]) - value_of(second[i])
        trouble = np.int32(trouble + (not abs(difference) < np.inf))
    return bool(trouble)


@kernel
def _accumulate(total: Array, factor: float, values: Array, add: bool) -> bool:
    """total += factor·values, or else = that. Tells whether any value is not finite."""
    trouble = np.int32(0)
    for i in range(total.size):
        value = value_of(values[i])
        total[i] = total[i] + factor * value if add else factor * value
        trouble = np.int32(trouble + (not abs(value) < np.inf))
    return bool(trouble)


@kernel
def add_scaled(total: Array, factor: float, values: Array) -> None:
    for i in range(total.size):
        total[i] += factor * values[i]
