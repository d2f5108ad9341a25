"""ggml's Q8_0, byte for byte: a float16 scale, then 32 int8 codes, with value = scale * code.

It has nothing to search or interleave, so one kernel each way keeps up with the disk.
"""

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import bits_of, float_of, float_to_half, half_to_float
from afinar.checkpoint.jit import kernel
from afinar.codecs.runs import round_half_away

LENGTH, NBYTES = 32, 34
REACH = 127
"""The largest code, of either sign."""


def encode(values: Array, importance: Array | None) -> Array:
    """Importance changes nothing at this precision, as in ggml."""
    blocks = np.empty((values.size // LENGTH, NBYTES), np.uint8)
    if _encode(values.reshape(-1, LENGTH), blocks):
        raise OverflowError
    return blocks


def decode(packed: Array) -> Array:
    values = np.empty((packed.size // NBYTES, LENGTH), np.float32)
    _decode(packed.reshape(-1, NBYTES), values)
    return values


def terms(packed: Array) -> tuple[Array, Array]:
    scales = packed.view(np.float16)[:: NBYTES // 2].astype(np.float32)
    return scales, -REACH * scales


def put_codes(packed: Array, codes: Array) -> None:
    packed.reshape(-1, NBYTES)[:, 2:] = codes.reshape(-1, LENGTH) - np.uint8(REACH)


@kernel
def _encode(values: Array, blocks: Array) -> bool:
    overflowed = False
    for index in range(len(values)):
        x, block = values[index], blocks[index]
        largest = np.uint32(0)  # magnitudes order as their bits do, and this form vectorises
        for i in range(x.size):
            largest = max(largest, np.uint32(bits_of(x[i]) & 0x7FFFFFFF))
        scale = float_of(largest) / np.float32(REACH)
        half = float_to_half(scale)
        block[0], block[1] = half & 0xFF, half >> 8
        overflowed |= bool(half >= 0x7C00)
        inverse = np.float32(1) / scale if scale > np.float32(1e-38) else np.float32(0)
        for i in range(x.size):
            block[2 + i] = round_half_away(x[i] * inverse)
    return overflowed


@kernel
def _decode(blocks: Array, values: Array) -> None:
    for index in range(len(values)):
        x, block = values[index], blocks[index]
        scale = half_to_float(block[0] | (block[1] << 8))
        for i in range(x.size):
            x[i] = scale * np.float32(np.int8(block[2 + i]))
