"""Tensors as flat sequences, for the encodings whose runs pay no heed to rows."""

import math
from collections.abc import Callable

import numpy as np

from afinar.checkpoint import Array, DType, Reader, Tensor
from afinar.checkpoint.scheduler import parallel_map
from afinar.checkpoint.tensor import TILE_ELEMENTS

Span = Callable[[int, int], Array]
"""Maps a start and a stop to the elements between them. The stop may lie beyond the end."""


def elements(tensor: Tensor) -> Span:
    """The tensor as it is stored."""
    return _span(tensor, tensor.stored)


def values(tensor: Tensor) -> Span:
    """The tensor as finite float32 values."""
    return _span(tensor, lambda rows: tensor.values(rows).astype(np.float32, copy=False))


def _span(tensor: Tensor, read: Reader) -> Span:
    def span(start: int, stop: int) -> Array:
        stop = min(stop, tensor.size)
        rows = covering(start, stop, tensor.width)
        return read(rows).ravel()[start - rows.start * tensor.width :][: stop - start]

    return span


def covering(start: int, stop: int, length: int) -> slice:
    """The runs of `length` that the elements from `start` to `stop` fall in."""
    return slice(start // length, -(-stop // length))


def by_runs(start: int, stop: int, length: int, compute: Span) -> Array:
    """`compute(start, stop)`, in pieces that begin where a run does or else stay inside one."""
    edge = start + -start % length
    if start < edge < stop:
        return np.concatenate([compute(start, edge), compute(edge, stop)])
    return compute(start, stop)


def tensor_of(
    shape: tuple[int, ...], dtype: DType, label: str, span: Span, cost: float = 1
) -> Tensor:
    """The tensor whose elements `span` gives, each made from about `cost` of a source's."""
    width = math.prod(shape[-1:])
    step = max(1, int(2 * TILE_ELEMENTS / cost))

    def read(rows: slice) -> Array:
        start, stop = rows.start * width, rows.stop * width
        if stop - start <= step:
            return span(start, stop).reshape(-1, width)
        pieces = parallel_map(lambda at: span(at, min(at + step, stop)), range(start, stop, step))
        return np.concatenate(pieces).reshape(-1, width)

    return Tensor(shape, dtype, read, label)


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor_of(shape, tensor.dtype, tensor.label, elements(tensor))
