"""A weight with a low-rank update applied, a tile at a time."""

from dataclasses import dataclass, replace

import numpy as np

from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.jit import kernel
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.tensor import Reader
from afinar.errors import InputError


@dataclass(frozen=True)
class Update:
    """The change scale·B·A to one weight."""

    a: Tensor
    """[rank, inputs]"""
    b: Tensor
    """[outputs, rank]"""
    scale: float
    transposed: bool
    """The weight is stored [inputs, outputs], as an embedding's or GPT-2's Conv1D's is."""
    magnitude: Tensor | None = None
    """DoRA's length for each output's weights."""

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (inputs, outputs) if self.transposed else (outputs, inputs)


@dataclass(frozen=True)
class Folded:
    """The reader of a tensor that is exactly a weight plus an update, and that shows the two."""

    weight: Tensor
    update: Update
    read: Reader

    def __call__(self, rows: slice) -> Array:
        return self.read(rows)


def updated(weight: Tensor, update: Update) -> Tensor:
    @once
    def factors() -> tuple[Array, Array]:
        """[rows, rank] and [rank, width], in the stored orientation."""
        with np.errstate(over="ignore"):
            a, b = _whole(update.a), _whole(update.b) * np.float32(update.scale)
        if not np.isfinite(b).all():
            raise InputError(f"{update.b.label} is too large for a scale of {update.scale:g}.")
        return (
            (np.ascontiguousarray(a.T), np.ascontiguousarray(b.T)) if update.transposed else (b, a)
        )

    def read(rows: slice) -> Array:
        left, right = factors()
        values = weight.values(rows)
        out = np.empty_like(values)
        _add_product(values, left[rows], right, out)
        return out

    summed = replace(weight, read=Folded(weight, update, read), encoding=None)
    return (
        _with_lengths(summed, update.magnitude, update.transposed) if update.magnitude else summed
    )


def _with_lengths(weight: Tensor, magnitude: Tensor, by_column: bool) -> Tensor:
    @once
    def column_lengths() -> Array:
        squares = weight.map_tiles(lambda rows: _squares(weight.read(rows), axis=0))
        return np.asarray(np.sqrt(sum(squares)))

    def read(rows: slice) -> Array:
        values, wanted = weight.read(rows), _whole(magnitude).ravel()
        if by_column:
            gain = wanted / column_lengths()
        else:
            gain = (wanted[rows] / np.sqrt(_squares(values, axis=1)))[:, None]
        return np.asarray(values * gain.astype(values.dtype))

    return replace(weight, read=read)


def _squares(values: Array, axis: int) -> Array:
    return np.asarray(np.square(values).sum(axis, dtype=np.float64))


def _whole(tensor: Tensor) -> Array:
    return tensor.values(slice(0, tensor.height))


@kernel
def _add_product(weight: Array, left: Array, right: Array, out: Array) -> None:
    """out = weight + left @ right. BLAS would start threads of its own inside each of ours."""
    rank, width = right.shape
    for row in range(len(weight)):
        total, mix = out[row], left[row]
        total[:] = 0
        for r in range(0, rank - 3, 4):  # four terms for each pass over the row
            m0, m1, m2, m3 = mix[r], mix[r + 1], mix[r + 2], mix[r + 3]
            r0, r1, r2, r3 = right[r], right[r + 1], right[r + 2], right[r + 3]
            for i in range(width):
                total[i] += (m0 * r0[i] + m1 * r1[i]) + (m2 * r2[i] + m3 * r3[i])
        for r in range(rank - rank % 4, rank):
            for i in range(width):
                total[i] += mix[r] * right[r, i]
        for i in range(width):
            total[i] += weight[row, i]
