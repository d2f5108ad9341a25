"""Keeping calibrated tensors on the disk until they are written."""

import tempfile
import threading
import weakref
from collections.abc import Callable

import numpy as np

from afinar.checkpoint import Array, Tensor
from afinar.storage.disk_space import check_temporary_space, keeping

_WHAT = "the calibrated weights"


class Spill:
    """A temporary file with no name, which lasts as long as any tensor in it."""

    def __init__(self, expected_bytes: int) -> None:
        check_temporary_space(expected_bytes, _WHAT)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._size = 0

    def keep(self, tensor: Tensor) -> Tensor:
        """Compute a plain tensor now, rounded to its dtype, and give it as read from the file."""
        width, dtype = tensor.width, tensor.dtype
        with self._lock:
            start, self._size = self._size, self._size + tensor.size * dtype.itemsize

        def transfer(move: Callable[[memoryview], object], rows: slice, tile: Array) -> Array:
            with self._lock, keeping(_WHAT):
                self._file.seek(start + rows.start * width * dtype.itemsize)
                move(tile.ravel().view(np.uint8).data)
            return tile

        def write(rows: slice) -> None:
            transfer(self._file.write, rows, tensor.stored(rows))

        def read(rows: slice) -> Array:
            tile = np.empty((rows.stop - rows.start, width), dtype)
            return transfer(self._file.readinto, rows, tile)

        tensor.map_tiles(write)
        return Tensor(tensor.shape, dtype, read, tensor.label)
