"""Tensors that rearrange the values of others."""

import threading
from collections.abc import Callable

import numpy as np

from afinar.checkpoint.dtypes import Array, DType
from afinar.checkpoint.tensor import Encoding, Tensor


def take_rows(tensor: Tensor, sources: Array) -> Tensor:
    """`tensor[sources]` of a matrix or a vector. An encoding by whole rows is carried along."""
    if len(tensor.shape) == 1:
        return Tensor(
            (len(sources),),
            tensor.dtype,
            lambda rows: tensor.read(rows).take(sources, axis=1),
            tensor.label,
        )

    encoding = tensor.encoding
    if encoding and all(part.height == tensor.height for part in encoding.parts.values()):
        parts = {name: take_rows(part, sources) for name, part in encoding.parts.items()}
        encoding = Encoding(encoding.scheme, parts)
    else:
        encoding = None
    return Tensor(
        (len(sources), tensor.width),
        tensor.dtype,
        lambda rows: gather(tensor, sources[rows]),
        tensor.label,
        encoding,
    )


def gather(tensor: Tensor, wanted: Array) -> Array:
    """The rows of `tensor` numbered `wanted`, with one read for each run of neighbours."""
    distinct, places = np.unique(wanted, return_inverse=True)
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    pieces = [tensor.read(slice(int(run[0]), int(run[-1]) + 1)) for run in runs]
    gathered: Array = np.concatenate(pieces)[places]
    return gathered


def transposed(tensor: Tensor) -> Tensor:
    """The transpose of a matrix."""
    shape = tensor.shape[::-1]
    return whole(shape, tensor.dtype, lambda: tensor.read(slice(0, tensor.height)).T, tensor.label)


def whole(shape: tuple[int, ...], dtype: DType, compute: Callable[[], Array], label: str) -> Tensor:
    """A tensor that can only be had all at once: the escape hatch from streaming.

    The array is dropped when each row has been read, so memory is bounded by the largest such
    tensor for each thread. Another pass computes it again.
    """
    lock = threading.Lock()
    held: Tensor | None = None
    unread = 0

    def read(rows: slice) -> Array:
        nonlocal held, unread
        with lock:
            if held is None:
                held = Tensor.of(compute(), label)
                unread = held.height
            source = held
            unread -= rows.stop - rows.start
            if unread <= 0:
                held = None
        return source.read(rows)

    return Tensor(shape, dtype, read, label)
