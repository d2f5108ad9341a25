"""Tensors at byte offsets of a file, read and written by many threads at once.

Files are read into buffers and not mapped: mapped pages count as resident memory, and a file
that shrinks under a mapping kills the process.
"""

import errno
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from afinar import progress
from afinar.checkpoint import Array, DType, Tensor
from afinar.checkpoint.scheduler import parallel_map
from afinar.errors import InputError

_POSITIONAL = hasattr(os, "preadv")  # Windows has to seek, under a lock

Piece = bytes | Tensor
"""Consecutive bytes of a file that is being written."""


class InputFile:
    """A file that stays open for as long as any of its tensors lives."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self.path = path
        self.size = os.fstat(self._file.fileno()).st_size

    def array(self, offset: int, count: int, dtype: DType) -> Array:
        buffer = np.empty(count * dtype.itemsize, np.uint8)
        filled = 0
        while filled < buffer.size:
            got = self._read_into(buffer.data[filled:], offset + filled)
            if not got:
                raise InputError(f"{self.path} became shorter while it was being read.")
            filled += got
        return buffer.view(dtype)

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes: fewer at the end of the file."""
        count = max(0, min(count, self.size - offset))
        return self.array(offset, count, np.dtype(np.uint8)).tobytes()

    def tensor(self, name: str, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """The row-major, little-endian tensor that starts at `offset`."""
        end = offset + math.prod(shape) * dtype.itemsize
        if end > self.size:
            raise InputError(
                f"{self.path} is truncated: tensor {name} ends at byte {end:,}, and the file has "
                f"{self.size:,}. Download or copy it again."
            )
        width = shape[-1] if shape else 1

        def read(rows: slice) -> Array:
            height = rows.stop - rows.start
            start = offset + rows.start * width * dtype.itemsize
            return self.array(start, height * width, dtype).reshape(height, width)

        return Tensor(shape, dtype, read, f"Tensor {name} in {self.path}")

    def span(self, start: int, end: int) -> Tensor:
        """Bytes to be copied into another file, a tile at a time."""
        return self.tensor(f"at byte {start}", start, (end - start, 1), np.dtype(np.uint8))

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if _POSITIONAL:
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer)


@dataclass(frozen=True)
class FilePlan:
    """Every byte of a file, laid out before any tensor is computed. Gaps are zeros."""

    size: int
    pieces: list[tuple[int, Piece]]
    """Contents by offset."""
    seal: Callable[[InputFile], Iterable[tuple[int, bytes]]] | None = None
    """Gives the contents that follow from the others, such as checksums, once those are written."""
    warnings: tuple[str, ...] = ()
    """What the user should know about this file."""

    @staticmethod
    def of(*contents: Piece) -> "FilePlan":
        """The contents, one after another."""
        offsets = list(itertools.accumulate(map(length, contents), initial=0))
        return FilePlan(offsets[-1], list(zip(offsets, contents, strict=False)))


def write_files(plans: Iterable[tuple[Path, FilePlan]], task: progress.Task) -> None:
    for path, plan in plans:
        _write_file(path, plan, task)


def _write_file(path: Path, plan: FilePlan, task: progress.Task) -> None:
    lock = threading.Lock()

    def put(data: memoryview, offset: int) -> None:
        written = 0
        while written < len(data):
            if _POSITIONAL:
                written += os.pwrite(file.fileno(), data[written:], offset + written)
            else:
                with lock:
                    file.seek(offset + written)
                    written += file.write(data[written:])
        task.advance(written)

    def write(piece: tuple[int, Piece]) -> None:
        offset, content = piece
        if isinstance(content, bytes):
            put(memoryview(content), offset)
            return
        tensor, row_bytes = content, content.width * content.dtype.itemsize
        tensor.map_tiles(
            lambda rows: put(
                tensor.stored(rows).ravel().view(np.uint8).data, offset + rows.start * row_bytes
            )
        )

    with path.open("xb", buffering=0) as file:
        _reserve(file.fileno(), plan.size)
        # Largest first, so that the threads finish together.
        parallel_map(write, sorted(plan.pieces, key=lambda piece: -length(piece[1])))
        for piece in plan.seal(InputFile(path)) if plan.seal else ():
            write(piece)


def length(content: Piece) -> int:
    return len(content) if isinstance(content, bytes) else content.nbytes


def check_storable(tensors: Mapping[str, Tensor], dtypes: Collection[DType], target: str) -> None:
    """Refuse tensors of a dtype that the target has no code for."""
    unfit = [name for name, tensor in tensors.items() if tensor.dtype not in dtypes]
    if unfit:
        types = ", ".join(sorted({tensors[name].dtype.name for name in unfit}))
        raise InputError(
            f"{target} cannot hold {types}, the type of {len(unfit)} tensors such as {unfit[0]}. "
            "Give --dtype float32 to write their values, or choose another format."
        )


def _reserve(descriptor: int, size: int) -> None:
    """Claim the blocks at once: writes are then faster, and a full disk shows before any work."""
    if size and hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
    os.ftruncate(descriptor, size)
