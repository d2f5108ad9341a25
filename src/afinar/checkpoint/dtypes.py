"""Element types, and the casts between stored floats and the floats that we compute in.

The 16-bit casts are kernels because NumPy's and ml_dtypes' own are several times slower, and
because a kernel counts the values that are not finite on its way.
"""

import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from afinar.checkpoint.jit import inline, kernel
from afinar.errors import AfinarError, choose

if sys.byteorder != "little":  # every format is, and tensors are read with no conversion
    raise AfinarError("afinar runs only on little-endian processors.")

Array = npt.NDArray[Any]
DType = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
UINT8: DType = np.dtype(np.uint8)
FLOAT4: DType = np.dtype(ml_dtypes.float4_e2m1fn)

_PACKED_BITS: dict[DType, int] = {
    FLOAT4: 4,
    np.dtype(ml_dtypes.float6_e2m3fn): 6,
    np.dtype(ml_dtypes.float6_e3m2fn): 6,
}

FLOATS = {dtype.name: dtype for dtype in (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)}
_FLOAT_SET = frozenset(FLOATS.values())
_SHORT_NAMES = {"bf16": "bfloat16", "half": "float16", "float": "float32", "double": "float64"} | {
    f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)
}


def parse_float(name: str) -> DType:
    name = name.lower().removeprefix("torch.")
    return choose(FLOATS, _SHORT_NAMES.get(name, name), "dtype")


def is_float(dtype: DType) -> bool:
    return dtype in _FLOAT_SET


def is_minifloat(dtype: DType) -> bool:
    """Floats of 8 bits or fewer, which are stored and cast, and never computed in."""
    return dtype.name.startswith(("float4_", "float6_", "float8_"))


def bits_in(dtype: DType) -> int:
    """In a file. In an array, even the smallest float has a byte to itself."""
    return _PACKED_BITS.get(dtype) or 8 * dtype.itemsize


def promote(*dtypes: DType) -> DType:
    """The narrowest float type that holds every one of `dtypes`."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def widen(stored: Array) -> tuple[Array, int]:
    """`stored` as float32 (float64 stays), and how many of its values are NaN or infinite."""
    if stored.dtype in _WIDEN:
        values = np.empty(stored.shape, np.float32)
        return values, _WIDEN[stored.dtype](stored.view(np.uint16).ravel(), values.ravel())
    values = stored if stored.dtype == FLOAT64 else stored.astype(np.float32, copy=False)
    return values, _count_not_finite(values.ravel())


def for_kernel(stored: Array) -> Array:
    """Floats for a kernel that reads them with `value_of`. Nothing checks that they are finite.

    bfloat16 goes as its bits, since widening it in the kernel's own loop costs next to nothing.
    """
    if stored.dtype == BFLOAT16:
        return stored.view(np.uint16)
    return stored if stored.dtype in (FLOAT32, FLOAT64) else widen(stored)[0]


def narrow(values: Array, dtype: DType) -> tuple[Array, int]:
    """`values` rounded to nearest even in `dtype`, and how many finite ones overflowed."""
    if values.dtype in _WIDEN or values.dtype.itemsize == 1:  # E8M0 has float32's range
        values = widen(values)[0]
    if values.dtype == FLOAT32 and dtype in _NARROW:
        bits = np.empty(values.shape, np.uint16)
        return bits.view(dtype), _NARROW[dtype](values.ravel(), bits.ravel())
    with np.errstate(over="ignore"):
        stored = values.astype(dtype, copy=False)
    if dtype.itemsize >= values.dtype.itemsize:
        return stored, 0
    return stored, int(np.count_nonzero(np.isinf(stored) & np.isfinite(values)))


@inline
def bits_of(value: Any) -> np.uint32:
    return np.float32(value).view(np.uint32)


@inline
def float_of(bits: Any) -> np.float32:
    return np.uint32(bits).view(np.float32)


@inline
def value_of(element: Any) -> Any:
    """An element of what `for_kernel` gives."""
    if isinstance(element, np.uint16):
        return float_of(np.uint32(element) << 16)
    return element


@inline
def half_to_float(half: Any) -> np.float32:
    """The value of float16 bits. Numba has no float16, and this form vectorises anywhere."""
    magnitude = np.uint32(half & 0x7FFF)
    moved = np.uint32(magnitude << 13)
    if magnitude >= 0x7C00:
        bits = np.uint32(moved | 0x7F800000)
    elif magnitude >= 0x0400:
        bits = np.uint32(moved + ((127 - 15) << 23))
    else:
        bits = bits_of(np.float32(np.int32(magnitude)) * np.float32(2.0**-24))
    return float_of(bits | np.uint32((half & 0x8000) << 16))


@inline
def float_to_half(value: Any) -> np.uint16:
    """The float16 bits nearest to a float32, ties to even."""
    bits = bits_of(value)
    magnitude = np.uint32(bits & 0x7FFFFFFF)
    if magnitude >= 0x47800000:  # 65536 and beyond
        half = np.uint32(0x7E00 if magnitude > 0x7F800000 else 0x7C00)
    elif magnitude >= 0x38800000:  # normal in float16
        rounded = np.uint32(magnitude + 0xFFF + ((magnitude >> 13) & 1))
        half = np.uint32(np.uint32(rounded - ((127 - 15) << 23)) >> 13)
    else:  # next to 0.5, float32's own step is 2**-24, so the addition does the rounding
        half = np.uint32(bits_of(float_of(magnitude) + np.float32(0.5)) - 0x3F000000)
    return np.uint16(half | ((bits >> 16) & 0x8000))


@kernel
def _widen_bfloat16(bits: Array, out: Array) -> int:
    not_finite = np.int32(0)
    for i in range(bits.size):
        out[i] = float_of(np.uint32(bits[i]) << 16)
        not_finite = np.int32(not_finite + (not abs(out[i]) < np.inf))
    return int(not_finite)


@kernel
def _widen_float16(bits: Array, out: Array) -> int:
    not_finite = np.int32(0)
    for i in range(bits.size):
        out[i] = half_to_float(bits[i])
        not_finite = np.int32(not_finite + (not abs(out[i]) < np.inf))
    return int(not_finite)


@kernel
def _count_not_finite(values: Array) -> int:
    not_finite = np.int32(0)
    for i in range(values.size):
        not_finite = np.int32(not_finite + (not abs(values[i]) < np.inf))
    return int(not_finite)


@kernel
def _narrow_bfloat16(values: Array, out: Array) -> int:
    overflowed = np.int32(0)
    for i in range(values.size):
        value = values[i]
        bits = bits_of(value)
        rounded = np.uint32(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        out[i] = rounded if value == value else np.uint32(0x7FC0)
        too_large = (abs(value) >= float_of(0x7F7F8000)) & (abs(value) < np.inf)
        overflowed = np.int32(overflowed + too_large)
    return int(overflowed)


@kernel
def _narrow_float16(values: Array, out: Array) -> int:
    overflowed = np.int32(0)
    for i in range(values.size):
        value = values[i]
        out[i] = float_to_half(value)
        too_large = (abs(value) >= np.float32(65520)) & (abs(value) < np.inf)
        overflowed = np.int32(overflowed + too_large)
    return int(overflowed)


_Cast = Callable[[Array, Array], int]
_WIDEN: dict[DType, _Cast] = {BFLOAT16: _widen_bfloat16, FLOAT16: _widen_float16}
_NARROW: dict[DType, _Cast] = {BFLOAT16: _narrow_bfloat16, FLOAT16: _narrow_float16}
