"""Rounding the factors of an integer product, a row at a time, so that no sum can overflow.

16 bits: each row is scaled to a length of at most √(2³¹), so by Cauchy-Schwarz a sum fits int32.

8 bits are too few for rows with outliers. So both factors first have each 64 neighbours mixed by
one orthogonal matrix, which leaves their product as it was and makes the values about normal
(Ashkboos et al., "QuaRot", 2024). Inputs become 0 to 160, around 80. Eight products meet in an
int16, so among such eight weights the positive ones add up to at most 204, as do the negative ones.
That split of an int16's range gives inputs and weights about the same error.

Each function fills `codes`, with zeros as padding, and returns the value of one step. A NaN or an
infinity passes through that step.
"""

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import bits_of, float_of
from afinar.checkpoint.jit import inline
from afinar.kernels.cpu.tiles import MIXED, hadamard

_LENGTH = np.float32(46300)  # √(2³¹) less what rounding can add to a segment's length
ZERO_POINT = 80
_EIGHT_WEIGHTS = np.float32(32767 // (2 * ZERO_POINT) - 4)  # rounding adds up to a half to each
_TINY = np.float32(1e-30)


@inline
def shorts(values: Array, codes: Array) -> np.float32:
    top = _largest_magnitude(values)
    shrink, squares = np.float32(1) / max(top, _TINY), np.float32(0)
    for i in range(values.size):  # relative to the largest, so that no square underflows
        squares += (values[i] * shrink) ** 2
    steps = min(_LENGTH / np.sqrt(squares), np.float32(32767))
    for i in range(values.size):
        codes[i] = np.int32(np.rint(values[i] * (steps * shrink)))
    codes[values.size :] = 0
    return np.float32(top / steps)


@inline
def full_shorts(values: Array, codes: Array) -> np.float32:
    """Over all of int16's range, for sums that are too short to overflow."""
    top = _largest_magnitude(values)
    gain = np.float32(32767) / max(top, _TINY)
    for i in range(values.size):
        codes[i] = np.int32(np.rint(values[i] * gain))
    return np.float32(top / np.float32(32767))


@inline
def step_of_shorts(length: np.float32, top: np.float32) -> np.float32:
    """The step that `shorts` takes for values of this length and largest magnitude."""
    return np.float32(max(length / _LENGTH, top / np.float32(32767)) + _TINY)


@inline
def input_bytes(values: Array, gains: Array, mixed: Array, codes: Array) -> np.float32:
    _mix(values, gains, mixed)
    step = _largest_magnitude(mixed) / np.float32(ZERO_POINT)
    _round_to_bytes(mixed, step, np.uint32(ZERO_POINT), codes)
    return np.float32(step)


@inline
def weight_bytes(values: Array, gains: Array, mixed: Array, codes: Array) -> tuple[np.float32, int]:
    """Also returns what takes the inputs' zero point out of a sum with these weights."""
    _mix(values, gains, mixed)
    spread = np.uint32(0)
    for block in range(mixed.size // 16):
        for pair in range(2):  # `int8_product` adds up one half of each of four words
            signed = sizes = np.float32(0)
            for word in range(4):
                for byte in range(2):
                    value = mixed[16 * block + 4 * word + 2 * pair + byte]
                    signed, sizes = signed + value, sizes + abs(value)
            spread = max(spread, np.uint32(bits_of((sizes + abs(signed)) * np.float32(0.5))))
    step = max(float_of(spread) / _EIGHT_WEIGHTS, _largest_magnitude(mixed) / np.float32(127))
    total = _round_to_bytes(mixed, step, np.uint32(0), codes)
    return step / np.float32(MIXED), -ZERO_POINT * total


@inline
def _mix(values: Array, gains: Array, mixed: Array) -> None:
    for i in range(values.size):
        mixed[i] = values[i] * gains[i]
    mixed[values.size :] = 0
    hadamard(mixed)


@inline
def _round_to_bytes(values: Array, step: np.float32, zero: np.uint32, codes: Array) -> int:
    """Returns the sum of the codes, without their zero point."""
    gain, out, total = np.float32(1) / max(step, _TINY), codes.view(np.uint8), np.int32(0)
    for i in range(values.size):
        code = np.int32(np.rint(values[i] * gain))
        out[i], total = code + zero, np.int32(total + code)
    return int(total)


@inline
def _largest_magnitude(values: Array) -> np.float32:
    top = np.uint32(0)
    for i in range(values.size):  # as integers, whose maximum vectorises and keeps a NaN
        top = max(top, np.uint32(bits_of(values[i]) & 0x7FFFFFFF))
    return float_of(top)
