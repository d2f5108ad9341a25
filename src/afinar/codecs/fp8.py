"""Lazy tensors stored as E4M3 floats, with a scale for each row or for the whole tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import ml_dtypes
import numpy as np

from afinar.checkpoint import Array, DType, Encoding, Tensor
from afinar.checkpoint.dtypes import FLOAT32, UINT8, bits_of
from afinar.checkpoint.jit import kernel
from afinar.checkpoint.scheduler import once
from afinar.codecs.error import Observer

CODES, SCALES = "codes", "scales"
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)

_LARGEST = np.float32(448)
_SMALLEST_NORMAL = np.float32(2**-6)
_LEVELS = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)


@dataclass(frozen=True)
class Fp8:
    granularity: Literal["tensor", "channel"] = "channel"

    @property
    def name(self) -> str:
        return f"fp8-{self.granularity}"

    @staticmethod
    def named(name: str) -> "Fp8 | None":
        return next((each for each in (Fp8("channel"), Fp8("tensor")) if each.name == name), None)


def part_shapes(
    shape: tuple[int, ...], dtype: DType, scheme: Fp8
) -> dict[str, tuple[tuple[int, ...], DType]]:
    """Runtimes hold scales in the model's 16-bit dtype."""
    scales = (1, 1) if scheme.granularity == "tensor" else (*shape[:-1], 1)
    return {CODES: (shape, UINT8), SCALES: (scales, dtype if dtype.itemsize == 2 else FLOAT32)}


def encode(tensor: Tensor, scheme: Fp8, observe: Observer | None = None) -> Tensor:
    shapes = part_shapes(tensor.shape, tensor.dtype, scheme)
    scale_dtype = shapes[SCALES][1]

    @once
    def shared() -> Array:
        tops = tensor.map_tiles(lambda rows: np.abs(tensor.values(rows)).max())
        return _scales(np.full((1, 1), max(tops)), scale_dtype)

    def scales_of(values: Array) -> Array:
        if scheme.granularity == "tensor":
            return np.repeat(shared(), len(values), axis=0)
        return _scales(np.abs(values).max(axis=1, keepdims=True), scale_dtype)

    def read_scales(rows: slice) -> Array:
        return shared() if scheme.granularity == "tensor" else scales_of(tensor.values(rows))

    def read_codes(rows: slice) -> Array:
        values = tensor.values(rows)
        scales, codes = scales_of(values), np.empty(values.shape, np.uint8)
        _round((values / scales).ravel(), codes.ravel())
        if observe:
            observe(rows.start * tensor.width, values, _LEVELS.take(codes) * scales)
        return codes

    def tile_by_tile(rows: slice) -> Array:
        """One tile of scales stands for many of values."""
        step = tensor.tiles()[0].stop
        starts = range(rows.start, rows.stop, step)
        return np.concatenate([read_scales(slice(at, min(at + step, rows.stop))) for at in starts])

    parts = {
        CODES: Tensor(*shapes[CODES], read_codes, tensor.label),
        SCALES: Tensor(*shapes[SCALES], tile_by_tile, tensor.label),
    }
    return decode(parts, tensor.dtype, scheme)


def decode(parts: Mapping[str, Tensor], dtype: DType, scheme: Fp8) -> Tensor:
    """The tensor that `parts` encode. They must have the shapes that `part_shapes` gives."""
    codes, scales = parts[CODES], parts[SCALES]

    @np.errstate(over="ignore")  # a corrupt scale decodes to infinity
    def read(rows: slice) -> Array:
        own = slice(0, 1) if scheme.granularity == "tensor" else rows
        return np.asarray(_LEVELS.take(codes.read(rows)) * scales.values(own))

    return Tensor(codes.shape, dtype, read, codes.label, Encoding(scheme.name, parts))


def as_floats(codes: Tensor) -> Tensor:
    """The same bytes, in the dtype that folders give them."""
    return replace(codes, dtype=E4M3, read=lambda rows: codes.read(rows).view(E4M3))


def _scales(tops: Array, dtype: DType) -> Array:
    """float32 values that `dtype` holds, rounded up so that nothing clips."""
    exact = (tops / _LARGEST).astype(np.float32)
    exact[exact == 0] = 1  # runtimes divide by it
    if dtype == FLOAT32:
        return exact
    scales = exact.astype(dtype)
    scales.view(np.uint16)[:] += scales.astype(np.float32) < exact
    return scales.astype(np.float32)


@kernel
def _round(values: Array, codes: Array) -> None:
    """To the nearest E4M3, with ties to even. It is several times as fast as ml_dtypes' cast."""
    for i in range(values.size):
        size = min(abs(values[i]), _LARGEST)
        bits = np.int32(bits_of(size))
        # Drop 20 bits of the mantissa, and move the exponent's bias from 127 to 7.
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
        code = np.int32(np.rint(size * np.float32(512))) if size < _SMALLEST_NORMAL else normal
        codes[i] = code | bits_of(values[i]) >> 24 & 0x80
