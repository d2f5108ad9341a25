"""Tensors at byte offsets of a file, read and written by many threads at once.

Files are read into buffers and not mapped: mapped pages count as resident memory, and a file
that shrinks under a mapping kills the process.
"""

import errno
import io
import itertools
import math
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from afinar import progress
from afinar.checkpoint import Array, DType, Tensor
from afinar.checkpoint.scheduler import parallel_map
from afinar.errors import AfinarError, InputError
from afinar.storage import remote
from afinar.wording import counted

_MOST_AT_ONCE = 1 << 30  # macOS refuses a read or write of 2 GiB

Piece = bytes | Tensor
"""Consecutive bytes of a file that is being written."""


def watch(path: Path, descriptor: int | None = None) -> Callable[[], None]:
    """A function that raises once the file has been written to, replaced or removed.

    Call it after reading and before using what was read. An open file is watched by its descriptor.
    """

    def stamp() -> tuple[int, int, bool] | None:
        try:
            status = path.stat() if descriptor is None else os.fstat(descriptor)
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_nlink > 0

    def check() -> None:
        if stamp() != first:
            raise _changed(path)

    first = stamp()
    return check


def _changed(path: Path) -> InputError:
    return InputError(f"{path} changed while it was being read. Run again once it is at rest.")


def _allow_more_files(descriptor: int) -> None:
    """Every shard of every input stays open, and macOS starts a process with room for 256."""
    with suppress(ImportError, OSError, ValueError):  # Windows has no `resource`
        import resource

        allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < allowed < 2 * descriptor:
            wanted = min(2 * allowed, ceiling) if ceiling > 0 else 2 * allowed
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, ceiling))


class InputFile:
    """A file that stays open for as long as any of its tensors lives, and must not change."""

    size: int
    check_unchanged: Callable[[], None]

    def __init__(self, path: Path) -> None:
        self.path, self._remote = path, remote.find(path)
        if self._remote:  # a commit's files never change
            self.size, self.check_unchanged = self._remote.size, lambda: None
            return
        try:
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        weakref.finalize(self, self._file.close)
        _allow_more_files(self._file.fileno())
        self._lock = threading.Lock()
        self.check_unchanged = watch(path, self._file.fileno())
        self.size = os.fstat(self._file.fileno()).st_size

    def array(self, offset: int, count: int, dtype: DType) -> Array:
        buffer = np.empty(count * dtype.itemsize, np.uint8)
        filled = 0
        while filled < buffer.size:
            got = self._read_into(buffer.data[filled : filled + _MOST_AT_ONCE], offset + filled)
            if not got:
                raise _changed(self.path)
            filled += got
        self.check_unchanged()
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
        if self._remote:
            content = self._remote.read(offset, offset + len(buffer))
            buffer[: len(content)] = content
            return len(content)
        try:
            if hasattr(os, "preadv"):
                return os.preadv(self._file.fileno(), [buffer], offset)
            with self._lock:  # Windows has to seek
                self._file.seek(offset)
                return self._file.readinto(buffer)
        except OSError as error:
            raise AfinarError(f"Cannot read {self.path}: {error.strerror}.") from None


class Window(io.RawIOBase):
    """A file or a part of one, for a library that wants a stream."""

    def __init__(self, file: InputFile, start: int = 0, size: int | None = None) -> None:
        self._file, self._start, self._position = file, start, 0
        self._size = file.size if size is None else size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        data = self._file.read(self._start + self._position, count)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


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
        with _writer(path, plan, task) as write:
            # Largest first, so that the threads finish together.
            parallel_map(write, sorted(plan.pieces, key=lambda piece: -length(piece[1])))


def write_in_step(plans: Iterable[tuple[Path, FilePlan]], task: progress.Task) -> None:
    """For files that are made from one source: whatever comes of one tensor is written together."""
    jobs = defaultdict(list)
    with ExitStack() as stack:
        for path, plan in plans:
            write = stack.enter_context(_writer(path, plan, task))
            for offset, content in plan.pieces:
                source = content.label if isinstance(content, Tensor) else None
                jobs[source].append(partial(write, (offset, content)))
        parallel_map(lambda job: job(), [job for alike in jobs.values() for job in alike])


@contextmanager
def _writer(
    path: Path, plan: FilePlan, task: progress.Task
) -> Iterator[Callable[[tuple[int, Piece]], None]]:
    """Gives a function that writes one of the plan's pieces, and then seals the file."""
    lock = threading.Lock()

    def put(data: memoryview, offset: int) -> None:
        written = 0
        while written < len(data):
            part = data[written : written + _MOST_AT_ONCE]
            if hasattr(os, "pwrite"):
                written += os.pwrite(file.fileno(), part, offset + written)
            else:
                with lock:
                    file.seek(offset + written)
                    written += file.write(part)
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

    reserve(path, plan.size)
    with path.open("r+b", buffering=0) as file:
        _allow_more_files(file.fileno())
        yield write
        for piece in list(plan.seal(InputFile(path))) if plan.seal else ():
            write(piece)


def length(content: Piece) -> int:
    return len(content) if isinstance(content, bytes) else content.nbytes


def check_storable(tensors: Mapping[str, Tensor], dtypes: Collection[DType], target: str) -> None:
    """Refuse tensors of a dtype that the target has no code for."""
    unfit = [name for name, tensor in tensors.items() if tensor.dtype not in dtypes]
    if unfit:
        types = ", ".join(sorted({tensors[name].dtype.name for name in unfit}))
        raise InputError(
            f"{target} cannot hold {types}, the type of {counted(len(unfit), 'tensor')} such as "
            f"{unfit[0]}. Give --dtype float32 to write the values, or choose another format."
        )


def reserve(path: Path, size: int) -> None:
    """Take the file's blocks at once: writes are then faster, and no other file gets the room."""
    path.touch()
    with path.open("r+b", buffering=0) as file:
        if size > path.stat().st_size and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise
        file.truncate(size)
