"""Block types whose codes pick from a table of 16 levels: value = scale * levels[code].

Whatever a type does to save bits, it unpacks to a code for each value and a scale for each run. So
one decoder serves all of these types, and one kernel multiplies by them.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import FLOAT16, narrow, widen
from afinar.checkpoint.jit import inline, kernel

SIZE = 16


@dataclass(frozen=True)
class Table:
    levels: Callable[[], Array]
    """float32 [16]"""
    run: int
    unpack: Callable[[Array], tuple[Array, Array]]
    """From uint8 [block, byte] to uint8 codes and float32 scales, each in order."""


@functools.cache
def published(name: str) -> Array:
    """An IQ type's levels, or its codebook as [point, value], from llama.cpp's own package."""
    import gguf.quants  # which takes a tenth of a second, and few runs need

    kind = getattr(gguf.quants, name.upper())
    if kind.grid_hex is None:
        return np.array(kind.kvalues, np.float32)
    kind.init_grid()
    return np.array(kind.grid, np.float32).reshape(kind.grid_shape)


def halves(blocks: Array, byte: int) -> Array:
    """float32 [block, 1]: the float16 at that byte of each block."""
    return widen(np.ascontiguousarray(blocks[:, byte : byte + 2]).view(np.float16))[0]


def rounded_to_half(numbers: Array) -> Array:
    """Raises OverflowError unless all are finite as float16."""
    rounded = narrow(numbers, FLOAT16)[0]
    if widen(rounded)[1]:
        raise OverflowError
    return rounded


def terms(table: Table, nbytes: int, packed: Array) -> tuple[Array, Array]:
    scales = table.unpack(packed.reshape(-1, nbytes))[1].ravel()
    return scales, np.zeros_like(scales)


def decode(table: Table, nbytes: int, packed: Array) -> Array:
    codes, scales = table.unpack(packed.reshape(-1, nbytes))
    return look_up(codes.reshape(-1, table.run), scales.ravel(), table.levels())


def look_up(codes: Array, scales: Array, levels: Array) -> Array:
    """`codes` is [run, position in it]."""
    values = np.empty(codes.shape, np.float32)
    _look_up(codes, scales, levels, values)
    return values


def nearest_codes(values: Array, scales: Array, levels: Array) -> Array:
    """A uint8 code for each of `values` [run, position in it]. A tie goes to the earlier level."""
    codes = np.empty(values.shape, np.uint8)
    _nearest_codes(values, scales, levels, codes)
    return codes


@inline
def nearest(value: np.float32, scale: np.float32, levels: Array) -> tuple[np.float32, np.float32]:
    """The code and its level. Both are floats, so that they share vector lanes with distances."""
    code, level, least = np.float32(0), levels[0], np.float32(np.inf)
    for index in range(SIZE):
        candidate = levels[index]
        distance = abs(scale * candidate - value)
        code = np.float32(index) if distance < least else code
        level = candidate if distance < least else level
        least = distance if distance < least else least
    return code, level


@kernel
def _nearest_codes(values: Array, scales: Array, levels: Array, codes: Array) -> None:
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
