"""Unpacking the block types that afinar reads and does not write."""

import ml_dtypes
import numpy as np

from afinar.checkpoint import Array
from afinar.codecs import bit_fields, ggml_mxfp4
from afinar.codecs.bit_fields import Bits, packed
from afinar.codecs.ggml_tables import SIZE, Table, halves, published

_FROM_MINUS_ONE = np.arange(SIZE, dtype=np.float32) - 1
_POWERS_OF_3 = 3 ** np.arange(5, dtype=np.uint8)

_SHIFTED_TRITS = np.resize(np.array([[-7, 1, 9], [-9, -1, 7]], np.float32) / 8, SIZE)
"""IQ1's levels: a point's -1, 0 and 1 moved up by an eighth, and then moved down."""


def _codes(blocks: Array, bits: Bits) -> Array:
    return bit_fields.get(blocks, bits).astype(np.uint8)


def _iq1(indices: Array, is_lowered: Array, d: Array, counts: Array) -> tuple[Array, Array]:
    trits = (published("iq1_s") + 1).astype(np.uint8).take(indices, axis=0)
    with np.errstate(invalid="ignore"):  # a corrupt block's NaNs are reported by its reader
        scales = d * (2 * counts + 1)
    return trits.reshape(*is_lowered.shape, -1) + 3 * is_lowered[:, :, None], scales


def _iq1_s(blocks: Array) -> tuple[Array, Array]:
    return _iq1(
        bit_fields.get(blocks, packed(2, 8, 32), Bits(34, 3, (8, 4), (16, 3))),
        _codes(blocks, Bits(34, 1, (8,), (16,), bit=15)),
        halves(blocks, 0),
        bit_fields.get(blocks, Bits(34, 3, (8,), (16,), bit=12)),
    )


def _iq1_m(blocks: Array) -> tuple[Array, Array]:
    """Its float16 is in the four nibbles that the counts leave over."""
    d = bit_fields.get(blocks, *(Bits(byte, 4, (1,), (0,), bit=4) for byte in range(49, 56, 2)))
    return _iq1(
        bit_fields.get(blocks, packed(0, 8, 32), Bits(32, 3, (32,), (4,))),
        _codes(blocks, Bits(32, 1, (32,), (4,), bit=3)),
        halves(d.view(np.uint8), 0),
        bit_fields.get(blocks, Bits(48, 3, (4, 4), (16, 3))),
    )


def _tq1_0(blocks: Array) -> tuple[Array, Array]:
    """A byte is a fraction of 256, whose digits in base 3 are five codes, or at the end four."""
    fractions = [
        (blocks[:, None, start:stop] * _POWERS_OF_3[:digits, None]).reshape(len(blocks), -1)
        for start, stop, digits in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
    ]
    return (np.hstack(fractions) * np.uint16(3) >> 8).astype(np.uint8), halves(blocks, 52)


def _tq2_0(blocks: Array) -> tuple[Array, Array]:
    return _codes(blocks, Bits(0, 2, (2, 4, 32), (256, 2, 8))), halves(blocks, 64)


def _q1_0(blocks: Array) -> tuple[Array, Array]:
    return 2 * _codes(blocks, packed(2, 1, 128)), halves(blocks, 0)


def _q2_0(blocks: Array) -> tuple[Array, Array]:
    return _codes(blocks, packed(2, 2, 64)), halves(blocks, 0)


def _nvfp4(blocks: Array) -> tuple[Array, Array]:
    """Four runs of E2M1, each with an unsigned E4M3 scale, in which ggml reads NaN as zero."""
    scales = (blocks[:, :4] & 0x7F).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return _codes(blocks, Bits(4, 4, (4, 2, 8), (64, 4, 8))), np.nan_to_num(scales) / 2


def decode_f8_e4m3(packed: Array) -> Array:
    return np.asarray(packed.view(ml_dtypes.float8_e4m3fn), np.float32)


def decode_q8(scale: type[np.floating], length: int, nbytes: int, packed: Array) -> Array:
    """q8_1 and q8_k: a scale, int8 codes from byte 4 on, and sums that only multiplying needs."""
    blocks = packed.reshape(-1, nbytes)
    with np.errstate(all="ignore"):
        scales = blocks.view(scale)[:, :1].astype(np.float32)
        return np.asarray(scales * blocks[:, 4 : 4 + length].view(np.int8))


IQ1_S = Table(lambda: _SHIFTED_TRITS, 32, _iq1_s)
IQ1_M = Table(lambda: _SHIFTED_TRITS, 16, _iq1_m)
TQ1_0 = Table(lambda: _FROM_MINUS_ONE, 256, _tq1_0)
TQ2_0 = Table(lambda: _FROM_MINUS_ONE, 256, _tq2_0)
Q1_0 = Table(lambda: _FROM_MINUS_ONE, 128, _q1_0)
Q2_0 = Table(lambda: _FROM_MINUS_ONE, 64, _q2_0)
NVFP4 = Table(lambda: ggml_mxfp4.LEVELS, 16, _nvfp4)
