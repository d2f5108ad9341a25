"""Kernels for the ggml types whose block is 32 values with one float16 scale.

They give the same bytes as ggml's reference code. The gguf package's NumPy versions do too, at a
tenth of the speed.
"""

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import bits_of, float_of, float_to_half, half_to_float
from afinar.checkpoint.jit import inline, kernel

_JUST_UNDER_HALF = np.float32(0.49999997)  # adding 0.5 would carry this very value up to 1


@inline
def _largest_magnitude(values: Array) -> np.float32:
    # Magnitudes order as their bits do, and an integer maximum vectorises.
    largest = np.uint32(0)
    for i in range(32):
        largest = max(largest, np.uint32(bits_of(values[i]) & 0x7FFFFFFF))
    return float_of(largest)


@inline
def _put_scale(block: Array, scale: np.float32) -> bool:
    """Store the scale in the first two bytes, and tell whether it overflowed."""
    half = float_to_half(scale)
    block[0] = half & 0xFF
    block[1] = half >> 8
    return bool((half & 0x7FFF) >= 0x7C00)


@inline
def _get_scale(block: Array) -> np.float32:
    return half_to_float(block[0] | (block[1] << 8))


@inline
def _reciprocal(scale: np.float32) -> np.float32:
    return np.float32(1) / scale if abs(scale) > np.float32(1e-38) else np.float32(0)


@kernel
def encode_q8_0(values: Array, blocks: Array) -> int:
    """A block is the scale, then 32 int8 codes: value = scale * code."""
    overflowed = 0
    for index in range(values.size // 32):
        x, block = values[32 * index :], blocks[34 * index :]
        scale = _largest_magnitude(x) / np.float32(127)
        overflowed += _put_scale(block, scale)
        inverse = _reciprocal(scale)
        for i in range(32):
            scaled = x[i] * inverse
            block[2 + i] = np.int32(scaled + np.copysign(_JUST_UNDER_HALF, scaled))
    return overflowed


@kernel
def decode_q8_0(blocks: Array, values: Array) -> None:
    for index in range(values.size // 32):
        x, block = values[32 * index :], blocks[34 * index :]
        scale = _get_scale(block)
        for i in range(32):
            x[i] = scale * np.float32(np.int8(block[2 + i]))


@kernel
def encode_q4_0(values: Array, blocks: Array) -> int:
    """A block is the scale, then codes i and i + 16 in byte i: value = scale * (code - 8)."""
    overflowed = 0
    for index in range(values.size // 32):
        x, block = values[32 * index :], blocks[18 * index :]
        largest = _largest_magnitude(x)
        first = 0
        while abs(x[first]) != largest:
            first += 1
        scale = x[first] / np.float32(-8)  # the extreme value takes the code with no mirror image
        overflowed += _put_scale(block, scale)
        inverse = _reciprocal(scale)
        for i in range(16):
            low = min(np.int32(15), np.int32(x[i] * inverse + np.float32(8.5)))
            high = min(np.int32(15), np.int32(x[i + 16] * inverse + np.float32(8.5)))
            block[2 + i] = low | (high << 4)
    return overflowed


@kernel
def decode_q4_0(blocks: Array, values: Array) -> None:
    for index in range(values.size // 32):
        x, block = values[32 * index :], blocks[18 * index :]
        scale = _get_scale(block)
        for i in range(16):
            x[i] = scale * np.float32(np.int32(block[2 + i] & 15) - 8)
            x[i + 16] = scale * np.float32(np.int32(block[2 + i] >> 4) - 8)
