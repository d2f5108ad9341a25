"""A tensor whose shape and dtype are known, and whose data is read by row range on demand."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from afinar.checkpoint.dtypes import Array, DType, bits_in, is_float, is_minifloat, narrow, widen
from afinar.checkpoint.scheduler import parallel_map
from afinar.errors import InputError
from afinar.wording import counted

R = TypeVar("R")

Reader = Callable[[slice], Array]
"""Maps a range of rows to a C-contiguous [rows, width] array, which the caller must not change."""

TILE_ELEMENTS = 1 << 18
"""Large enough to hide Python's cost for each tile, small enough to stay in the cache."""


@dataclass(frozen=True)
class Encoding:
    """How a quantized tensor is stored: the scheme's name, and the tensors that hold its bytes."""

    scheme: str
    parts: Mapping[str, "Tensor"]
    transposed: bool = False
    """Whether the parts encode the tensor's transpose; of a stack, that of each matrix."""
    regrouped: tuple[int, int] | None = None
    """Set if the parts hold the columns in the order that `views.regrouped` gives them."""


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A lazy tensor. A row runs along the last axis; the other axes are flattened into rows."""

    shape: tuple[int, ...]
    dtype: DType
    read: Reader
    """Computed floats come back wider than `dtype`, so a chain of operations rounds only once."""
    label: str
    """Says which tensor this is in an error."""
    encoding: Encoding | None = None
    """Set on a quantized tensor, whose `read` gives the decoded values."""

    @staticmethod
    def of(array: Array, label: str) -> "Tensor":
        native = np.asarray(array, array.dtype.newbyteorder("="))
        matrix = native.reshape(math.prod(array.shape[:-1]), math.prod(array.shape[-1:]))
        return Tensor(
            array.shape, native.dtype, lambda rows: np.ascontiguousarray(matrix[rows]), label
        )

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Bytes as stored."""
        if self.encoding:
            return sum(part.nbytes for part in self.encoding.parts.values())
        return self.size * bits_in(self.dtype) // 8

    @property
    def stored_as(self) -> str:
        """The name of the quantization scheme, or else of the dtype."""
        return self.encoding.scheme if self.encoding else self.dtype.name

    def values(self, rows: slice) -> Array:
        """Rows to compute with: float32 or float64, and finite."""
        values, not_finite = widen(self.read(rows))
        if not_finite:
            count = sum(widen(self.read(tile))[1] for tile in self.tiles())
            raise InputError(f"{self.label} has {counted(count, 'NaN or infinite value')}.")
        return values

    def stored(self, rows: slice) -> Array:
        """Rows to write: rounded to `dtype`."""
        tile = self.read(rows)
        if tile.dtype == self.dtype:
            return tile
        stored, overflowed = narrow(tile, self.dtype)
        if overflowed:
            count = sum(narrow(self.read(tile), self.dtype)[1] for tile in self.tiles())
            raise InputError(
                f"{self.label} has {counted(count, 'value')} too large for {self.dtype.name}. "
                "Use a dtype with more range, such as bfloat16 in place of float16."
            )
        return stored

    def tiles(self) -> list[slice]:
        """Row ranges that cover the tensor. They follow from its shape alone."""
        if not self.size:
            return []
        count = -(-self.size // TILE_ELEMENTS)
        height, step = self.height, -(-self.height // count)
        return [slice(start, min(start + step, height)) for start in range(0, height, step)]

    def map_tiles(self, function: Callable[[slice], R]) -> list[R]:
        """`function` of each tile's rows, computed on all threads and returned in order."""
        tiles = self.tiles()
        # The first tile goes alone. If it needs a statistic of the whole tensor, the other
        # threads are then free to help with that instead of queueing for it.
        return parallel_map(function, tiles[:1]) + parallel_map(function, tiles[1:])

    def numpy(self) -> Array:
        """The whole tensor as a new array."""
        whole = np.empty((self.height, self.width), self.dtype)
        self.map_tiles(lambda rows: np.copyto(whole[rows], self.stored(rows)))
        return whole.reshape(self.shape)

    def astype(self, dtype: DType) -> "Tensor":
        """The same values, to be stored as `dtype`. Integers and booleans keep their own."""
        if is_float(self.dtype) or is_minifloat(self.dtype):
            return replace(self, dtype=dtype, encoding=None)
        return self

    def __repr__(self) -> str:
        return f"Tensor({list(self.shape)}, {self.stored_as})"
