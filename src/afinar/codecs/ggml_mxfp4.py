"""MXFP4: a byte of exponent, then 32 floats of four bits (E2M1). Value j shares a byte with j + 16.

Without a search, the bytes are those of ggml's reference code. Values that came from MXFP4 are
encoded exactly either way.
"""

import numpy as np

from afinar.checkpoint import Array
from afinar.codecs import runs
from afinar.codecs.ggml_layouts import NIBBLES, pack_plane, unpack_plane
from afinar.codecs.ggml_tables import Table, look_up, nearest_codes

LENGTH, NBYTES = 32, 17

LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)
"""Twice the values of E2M1, so a block's scale is half of 2^(exponent - 127)."""

_SCALES = np.ldexp(np.float32(1), np.arange(256) - 128)


def encode(search: bool, values: Array, importance: Array | None) -> Array:
    """The largest value lands between 8 and 16. Above 12, the next exponent may lose less."""
    by_block = values.reshape(-1, LENGTH)
    lowest, highest = runs.extremes(values.ravel(), LENGTH)
    largest = np.maximum(highest, -lowest)
    exponents = np.where(largest > 0, np.frexp(largest)[1] + 124, 0).clip(0).astype(np.uint8)
    if search or importance is not None:
        weights = np.ones_like(values[0]) if importance is None else importance
        weights = weights / max(weights.max(), np.float32(1e-30))
        usual, wider = (_errors(by_block, exponents + more, weights) for more in (0, 1))
        exponents += wider < usual
    blocks = np.empty((len(by_block), NBYTES), np.uint8)
    blocks[:, 0] = exponents
    put_codes(blocks, nearest_codes(by_block, _SCALES[exponents], LEVELS))
    return blocks


def _errors(by_block: Array, exponents: Array, weights: Array) -> Array:
    scales = _SCALES[exponents]
    decoded = look_up(nearest_codes(by_block, scales, LEVELS), scales, LEVELS)
    with np.errstate(over="ignore", invalid="ignore"):  # an infinite error does not win
        misses = np.square(decoded - by_block).reshape(-1, weights.size) * weights
        return np.asarray(np.einsum("bi->b", misses.reshape(by_block.shape)))


def put_codes(packed: Array, codes: Array) -> None:
    packed.reshape(-1, NBYTES)[:, 1:] = pack_plane(codes.ravel(), NIBBLES).reshape(-1, LENGTH // 2)


def _unpack(blocks: Array) -> tuple[Array, Array]:
    codes = np.zeros(len(blocks) * LENGTH, np.uint8)
    unpack_plane(blocks[:, 1:], NIBBLES, codes)
    return codes, _SCALES[blocks[:, 0]]


TABLE = Table(lambda: LEVELS, LENGTH, _unpack)
