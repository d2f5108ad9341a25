"""Tensors that rearrange the values of others."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from afinar.checkpoint.dtypes import Array, DType
from afinar.checkpoint.scheduler import thread_count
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
    if encoding and _is_by_rows(encoding, tensor.height):
        parts = {name: take_rows(part, sources) for name, part in encoding.parts.items()}
        encoding = replace(encoding, parts=parts)
    else:
        encoding = None
    return Tensor(
        (len(sources), tensor.width),
        tensor.dtype,
        lambda rows: gather(tensor, sources[rows]),
        tensor.label,
        encoding,
    )


def _is_by_rows(encoding: Encoding, height: int) -> bool:
    return not encoding.transposed and all(p.height == height for p in encoding.parts.values())


def equal(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors hold the same values. It reads up to the first tile that differs."""
    return first.shape == second.shape and all(
        np.array_equal(first.read(rows), second.read(rows)) for rows in first.tiles()
    )


def gather(tensor: Tensor, wanted: Array) -> Array:
    """The rows of `tensor` numbered `wanted`, with one read for each run of neighbours."""
    distinct, places = np.unique(wanted, return_inverse=True)
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    pieces = [tensor.read(slice(int(run[0]), int(run[-1]) + 1)) for run in runs]
    gathered: Array = np.concatenate(pieces)[places]
    return gathered


def transposed(tensor: Tensor) -> Tensor:
    """The transpose of a matrix. An encoding is carried along, and marked as lying across."""
    shape, everything = tensor.shape[::-1], slice(0, tensor.height)
    result = whole(shape, tensor.dtype, lambda: tensor.read(everything).T, tensor.label)
    if encoding := tensor.encoding:
        return replace(result, encoding=replace(encoding, transposed=not encoding.transposed))
    return result


def deferred(like: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """The tensor that `compute` gives, called at each read. `like` has its form and encoding.

    Pass the slow work behind `compute` to `derive` among its `preparations`.
    """

    def part(key: str) -> Tensor:
        encoding = compute().encoding
        assert encoding, "it is encoded as `like` is"
        return encoding.parts[key]

    encoding = like.encoding
    if encoding:
        parts = {key: deferred(t, partial(part, key)) for key, t in encoding.parts.items()}
        encoding = replace(encoding, parts=parts)
    return replace(like, read=lambda rows: compute().read(rows), encoding=encoding)


def whole(shape: tuple[int, ...], dtype: DType, compute: Callable[[], Array], label: str) -> Tensor:
    """A tensor that can only be had all at once: the escape hatch from streaming.

    The array is dropped when each row has been read, or when its readers have moved on, so only
    those in use are in memory. Another pass computes it again.
    """
    lock = threading.Lock()

    def read(rows: slice) -> Array:
        with lock:
            held = _shelf.take(lock)
            if held is None:
                tensor = Tensor.of(compute(), label)
                held = _Held(tensor, np.ones(tensor.height, np.bool_))
            held.unread[rows] = False
            if held.unread.any():
                _shelf.put(lock, held)
        return held.tensor.read(rows)

    return Tensor(shape, dtype, read, label)


@dataclass(frozen=True)
class _Held:
    tensor: Tensor
    unread: Array
    """A flag for each row."""


class _Shelf:
    """The whole tensors that are partly read. One that a reader abandoned must not stay."""

    PATIENCE = 32
    """For each thread, the reads of others after which a tensor counts as abandoned."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[object, tuple[int, _Held]] = {}
        self._clock = 0

    def take(self, key: object) -> _Held | None:
        with self._lock:
            self._clock += 1
            _, held = self._entries.pop(key, (0, None))
            oldest = self._clock - self.PATIENCE * thread_count()
            self._entries = {key: item for key, item in self._entries.items() if item[0] > oldest}
            return held

    def put(self, key: object, held: _Held) -> None:
        with self._lock:
            self._entries[key] = (self._clock, held)


_shelf = _Shelf()
