"""Tensors that rearrange the values of others."""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from afinar.checkpoint.dtypes import FLOAT32, Array, DType, widen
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
    return Tensor(
        (len(sources), tensor.width),
        tensor.dtype,
        lambda rows: gather(tensor, sources[rows]),
        tensor.label,
        _carried([tensor], lambda part: take_rows(part, sources)),
    )


def _carried(tensors: Sequence[Tensor], view: Callable[..., Tensor]) -> Encoding | None:
    """The encoding of a view that only moves rows, if the tensors are all encoded alike by rows."""
    encodings = [t.encoding for t in tensors if t.encoding and _is_by_rows(t.encoding, t.height)]
    if len(encodings) < len(tensors) or len({(e.scheme, e.regrouped) for e in encodings}) > 1:
        return None
    parts = {name: view(*(each.parts[name] for each in encodings)) for name in encodings[0].parts}
    return replace(encodings[0], parts=parts)


def _is_by_rows(encoding: Encoding, height: int) -> bool:
    return not encoding.transposed and all(p.height == height for p in encoding.parts.values())


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The same values in the same order. An encoding is carried along if rows stay rows."""
    old, new = tensor.width, shape[-1]
    if old == new:
        encoding = _carried([tensor], lambda part: reshaped(part, (*shape[:-1], part.width)))
        return replace(tensor, shape=shape, encoding=encoding)

    def read(rows: slice) -> Array:
        start, stop = rows.start * new, rows.stop * new
        values = tensor.read(slice(start // old, -(-stop // old))).ravel()
        return values[start % old :][: stop - start].reshape(-1, new)

    return Tensor(shape, tensor.dtype, read, tensor.label)


def stacked(matrices: Sequence[Tensor], label: str) -> Tensor:
    """Matrices of one shape along a new first axis."""
    joined = join_rows(matrices, [matrix.height for matrix in matrices], label)
    return reshaped(joined, (len(matrices), *matrices[0].shape))


def unstacked(stack: Tensor) -> list[Tensor]:
    """The reverse of `stacked`."""
    count, height, width = stack.shape
    return split_rows(reshaped(stack, (count * height, width)), [height] * count)


def split_rows(tensor: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Each matrix's rows dealt out in turn: `counts[0]` to the first result, and so on.

    Where the counts add up to a matrix's height this cuts it. Counts of 1 and 1 part the even
    rows from the odd. An encoding by whole rows is carried along.
    """
    period, starts = sum(counts), itertools.accumulate(counts, initial=0)
    return [_dealt(tensor, period, *run) for run in zip(starts, counts, strict=False)]


def _dealt(tensor: Tensor, period: int, start: int, count: int) -> Tensor:
    def read(rows: slice) -> Array:
        if count == 1:  # one read for each row would cost more than the rows between
            tile = tensor.read(slice(rows.start * period, rows.stop * period))
            return np.ascontiguousarray(tile[start::period])
        turn, place = np.divmod(np.arange(rows.start, rows.stop), count)
        return gather(tensor, turn * period + start + place)

    *stack, height, width = tensor.shape
    encoding = _carried([tensor], lambda part: _dealt(part, period, start, count))
    shape = (*stack, height // period * count, width)
    return Tensor(shape, tensor.dtype, read, tensor.label, encoding)


def join_rows(tensors: Sequence[Tensor], counts: Sequence[int], label: str) -> Tensor:
    """The reverse of `split_rows`. An encoding that the tensors share is carried along."""
    period, sizes = sum(counts), np.array(counts)
    starts = np.cumsum(sizes) - sizes
    is_uniform = len({tensor.dtype for tensor in tensors}) == 1

    def before(row: int) -> list[int]:
        """How many rows each tensor has given before this one."""
        return list((row // period * sizes + np.clip(row % period - starts, 0, sizes)).tolist())

    def read(rows: slice) -> Array:
        spans = zip(tensors, before(rows.start), before(rows.stop), strict=True)
        tiles = [tensor.read(slice(start, stop)) for tensor, start, stop in spans if start < stop]
        if len(tiles) == 1:
            return tiles[0]
        if len({tile.dtype for tile in tiles}) > 1:
            tiles = [widen(tile)[0] for tile in tiles]
        owners = np.searchsorted(starts, np.arange(rows.start, rows.stop) % period, "right")
        joined: Array = np.concatenate(tiles)[np.argsort(np.argsort(owners, kind="stable"))]
        return joined

    *stack, _, width = tensors[0].shape
    return Tensor(
        (*stack, sum(tensor.shape[-2] for tensor in tensors), width),
        tensors[0].dtype if is_uniform else FLOAT32,
        read,
        label,
        _carried(tensors, lambda *parts: join_rows(parts, counts, label)),
    )


def regrouped(tensor: Tensor, groups: tuple[int, int]) -> Tensor:
    """The columns, seen as [*groups, width of one], with those first two axes swapped.

    That may tear a quantized block apart, so an encoding stays as it is and notes the order.
    """
    if 1 in groups:
        return tensor

    def read(rows: slice) -> Array:
        tile = tensor.read(rows)
        return tile.reshape(len(tile), *groups, -1).swapaxes(1, 2).reshape(tile.shape)

    encoding = tensor.encoding
    if encoding and not encoding.transposed and encoding.regrouped in (None, groups):
        encoding = replace(encoding, regrouped=None if encoding.regrouped else groups[::-1])
    else:
        encoding = None
    return replace(tensor, read=read, encoding=encoding)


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
    """The transpose of a matrix, or of each in a stack. An encoding is carried along, and marked
    as lying across."""
    *stack, height, width = tensor.shape

    def one(index: int) -> Tensor:
        rows = slice(index * height, (index + 1) * height)
        return whole((width, height), tensor.dtype, lambda: tensor.read(rows).T, tensor.label)

    result = one(0)
    if stack:
        matrices = [one(index) for index in range(math.prod(stack))]
        result = reshaped(stacked(matrices, tensor.label), (*stack, width, height))
    if (encoding := tensor.encoding) and not encoding.regrouped:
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
