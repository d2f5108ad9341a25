"""Kernels over runs of values that share a scale, which every codec is built from.

Arrays are flat. Run r is `values[r * length : (r + 1) * length]`, and the last may be short.
"""

from typing import Any

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import bits_of, float_of
from afinar.checkpoint.jit import inline, kernel

_JUST_UNDER_HALF = np.float32(0.49999997)  # adding 0.5 would carry this very value up to 1


def extremes(values: Array, length: int) -> tuple[Array, Array]:
    """The least and the greatest value of each run of float32 `values`."""
    lowest, highest = np.empty((2, -(-values.size // length)), np.float32)
    _extremes(values, length, lowest, highest)
    return lowest, highest


def expand(
    codes: Array, length: int, scales: Array, zeros: Array | int, offsets: Array | int = 0
) -> Array:
    """scale * (code - zero) + offset for each uint8 code. A scalar stands for every run."""
    count = -(-codes.size // length)
    terms = np.empty((3, count), np.float32)
    terms[0], terms[1], terms[2] = scales, zeros, offsets
    values = np.empty(codes.size, np.float32)
    _expand(codes, length, terms, values)
    return values


@inline
def clamped(value: np.float32, least: np.float32, greatest: np.float32) -> np.float32:
    """NaN gives `least`. This form is two instructions, where `min` and `max` are more."""
    value = value if value > least else least
    return value if value < greatest else greatest


@inline
def pick(condition: bool, if_true: Any, if_false: Any) -> np.float32:
    """A choice made with a bit mask. LLVM turns `a if c else a[i]` into a slow masked store."""
    first, second = bits_of(if_true), bits_of(if_false)
    mask = np.uint32(-np.int32(condition))
    return float_of(second + (np.uint32(first - second) & mask))


@inline
def round_half_away(value: np.float32) -> np.int32:
    return np.int32(value + np.copysign(_JUST_UNDER_HALF, value))


@inline
def _ordered(bits: np.int32) -> np.int32:
    """Turns a float's bits into an integer that orders as the float does, and back again."""
    return np.int32(bits ^ (np.int32(bits >> 31) & 0x7FFFFFFF))


@kernel
def _extremes(values: Array, length: int, lowest: Array, highest: Array) -> None:
    for index in range(lowest.size):
        run = values[index * length : (index + 1) * length]
        # An integer minimum vectorises, where a float's does not.
        least, greatest = np.int32(2**31 - 1), np.int32(-(2**31))
        for i in range(run.size):
            key = _ordered(np.int32(bits_of(run[i])))
            least, greatest = min(least, key), max(greatest, key)
        lowest[index], highest[index] = float_of(_ordered(least)), float_of(_ordered(greatest))


@kernel
def _expand(codes: Array, length: int, terms: Array, values: Array) -> None:
    for index in range(terms.shape[1]):
        scale, zero, offset = terms[0, index], terms[1, index], terms[2, index]
        run, out = codes[index * length : (index + 1) * length], values[index * length :]
        for i in range(run.size):
            out[i] = scale * (np.float32(run[i]) - zero) + offset
