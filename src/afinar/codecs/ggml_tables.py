"""Block types whose codes pick from a table of 16 levels: value = scale * levels[code].

Whatever a type does to save bits, it unpacks to a code for each value and a scale for each run. So
one decoder serves all of these types, and one kernel multiplies by them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline, kernel

SIZE = 16


@dataclass(frozen=True)
class Table:
    levels: Callable[[], Array]
    """float32 [16]"""
    run: int
    unpack: Callable[[Array], tuple[Array, Array]]
    """From uint8 [block, byte] to uint8 codes and float32 scales, each in order."""


def decode(table: Table, nbytes: int, packed: Array) -> Array:
    codes, scales = table.unpack(packed.reshape(-1, nbytes))
    values = np.empty((scales.size, table.run), np.float32)
    _look_up(codes.reshape(values.shape), scales.ravel(), table.levels(), values)
    return values


def nearest_codes(values: Array, scales: Array, levels: Array) -> Array:
    """A uint8 code for each of `values` [run, position in it]. A tie goes to the earlier level."""
    codes = np.empty(values.shape, np.uint8)
    _nearest_codes(values, scales, tuple(levels), codes)
    return codes


@inline
def nearest(
    value: np.float32, scale: np.float32, levels: tuple[np.float32, ...]
) -> tuple[np.float32, np.float32]:
    """The code and its level. Both are floats, so that they share vector lanes with distances."""
    code, level, least = np.float32(0), levels[0], np.float32(np.inf)
    for index in range(SIZE):
        distance = abs(scale * levels[index] - value)
        code = np.float32(index) if distance < least else code
        level = levels[index] if distance < least else level
        least = distance if distance < least else least
    return code, level


@kernel
def _nearest_codes(
    values: Array, scales: Array, levels: tuple[np.float32, ...], codes: Array
) -> None:
    for index in range(len(values)):
        run, scale, out = values[index], scales[index], codes[index]
        for i in range(run.size):
            out[i] = np.int32(nearest(run[i], scale, levels)[0])


@kernel
def _look_up(codes: Array, scales: Array, levels: Array, values: Array) -> None:
    for index in range(len(values)):
        run, scale, out = codes[index], scales[index], values[index]
        for i in range(run.size):
            out[i] = scale * levels[run[i]]
