"""One description of how any stored matrix's bytes become values, for a kernel to follow.

A value's code is gathered from one or two of its row's bytes. A float's code is its bits. Otherwise
value = scale · code + offset, where a run of values shares the two. Or the code picks one of 16
levels, which takes its place.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT16, FLOAT32
from afinar.checkpoint.scheduler import once
from afinar.codecs import ggml, ggml_q8, ggml_tables, integer, nf4, packing
from afinar.codecs.ggml_layouts import Layout, get_bytes
from afinar.codecs.integer_grid import Grid

PERIOD = 256
"""Every layout repeats itself after so many values."""

CODE_SHIFT = 8
"""Integer codes are gathered this many bits to the left, so that every shift is to the left."""

ONE_PIECE, TWO_PIECES, LEVEL, BRAIN_FLOAT, HALF_FLOAT = range(5)

_Piece = tuple[int, int, int]
"""Which byte, how far to shift it left, and the mask to apply then."""


@dataclass(frozen=True)
class Form:
    kind: int
    pieces: tuple[tuple[_Piece, _Piece], ...]
    """For each value of a period."""
    bits: int
    """Of a code."""
    block: int = PERIOD
    """How many values share a factor."""
    run: int = PERIOD
    """How many share a scale."""
    zero: int = 0
    """The code for 0, where no offsets are stored."""
    has_offsets: bool = False
    levels: tuple[float, ...] = ()


class Rows(NamedTuple):
    """Some rows' bytes. A side is the scale, or the offset if one is stored."""

    codes: Array
    """uint8 [rows, bytes]"""
    factors: Array
    """float32 [rows, blocks, sides], and empty for floats."""
    multipliers: Array
    """int8 [rows, runs, sides] for each factor, and empty where a block is one run."""


class Stored(NamedTuple):
    form: Form
    read: Callable[[slice], Rows]


def as_stored(matrix: Tensor) -> Stored | None:
    """None for float32, for values that are computed and not yet rounded, and for odd shapes."""
    if len(matrix.shape) != 2 or not matrix.size or matrix.width % 32:
        return None
    if not (encoding := matrix.encoding):
        is_narrow = matrix.dtype in (BFLOAT16, FLOAT16)
        is_stored = is_narrow and matrix.read(slice(0, 1)).dtype == matrix.dtype
        return _floats(matrix) if is_stored else None
    if encoding.transposed or encoding.regrouped:
        return None
    if encoding.scheme == "q8_0":
        return _q8_0(encoding.parts[ggml.BLOCKS])
    if (kind := ggml.READABLE.get(encoding.scheme)) and kind.layout:
        return _blocks(encoding.parts[ggml.BLOCKS], kind.layout)
    if kind and kind.table:
        return _from_table(encoding.parts[ggml.BLOCKS], kind.table, kind.nbytes)
    if scheme := nf4.Nf4.named(encoding.scheme):
        return _nf4(matrix, scheme)
    return _integers(matrix, grid) if (grid := Grid.named(encoding.scheme)) else None


def held_bytes(matrix: Tensor) -> int:
    """As stored, but for a type with a table, which unpacks to 4-bit codes and float32 scales."""
    kind = ggml.READABLE.get(matrix.stored_as)
    if kind and kind.table:
        return matrix.size // 2 + 4 * matrix.size // kind.table.run
    return matrix.nbytes


def _floats(matrix: Tensor) -> Stored:
    def read(rows: slice) -> Rows:
        codes = matrix.read(rows).view(np.uint8)
        return Rows(codes, _nothing(codes, np.float32), _nothing(codes, np.int8))

    kind, left = (BRAIN_FLOAT, 16) if matrix.dtype == BFLOAT16 else (HALF_FLOAT, 0)
    low, high = ((left + up, 0xFF << left + up) for up in (0, 8))
    return Stored(
        Form(kind, tuple(((2 * i, *low), (2 * i + 1, *high)) for i in range(PERIOD)), 16), read
    )


def _q8_0(packed: Tensor) -> Stored:
    def read(rows: slice) -> Rows:
        blocks = packed.read(rows).reshape(rows.stop - rows.start, -1, ggml_q8.NBYTES)
        codes = (blocks[:, :, 2:] ^ np.uint8(0x80)).reshape(len(blocks), -1)
        factors = blocks.view(np.float16)[:, :, :1].astype(np.float32)
        return Rows(codes, factors, _nothing(codes, np.int8))

    return Stored(Form(ONE_PIECE, _stream(8), 8, ggml_q8.LENGTH, ggml_q8.LENGTH, 128), read)


def _blocks(packed: Tensor, layout: Layout) -> Stored:
    def read(rows: slice) -> Rows:
        blocks, height = packed.read(rows).ravel().view(layout.record), rows.stop - rows.start
        codes = np.hstack([get_bytes(blocks, plane.field) for plane in layout.planes])
        sides = "dm" if layout.has_offset else "d"
        factors = np.stack([blocks[side] for side in sides], 1).astype(np.float32)
        codes, factors = codes.reshape(height, -1), factors.reshape(height, -1, len(sides))
        if not layout.multipliers:
            return Rows(codes, factors, _nothing(codes, np.int8))
        factors[:, :, 1:] *= -1
        both = layout.multipliers.unpack(get_bytes(blocks, "runs"))
        multipliers = np.stack(both[: len(sides)], 2).view(np.int8)
        return Rows(codes, factors, multipliers.reshape(height, -1, len(sides)))

    kind, bits = (
        ONE_PIECE if len(layout.planes) == 1 else TWO_PIECES,
        layout.levels.bit_length() - 1,
    )
    return Stored(
        Form(
            kind, _planes(layout), bits, layout.length, layout.run, layout.zero, layout.has_offset
        ),
        read,
    )


def _from_table(packed: Tensor, table: ggml_tables.Table, nbytes: int) -> Stored:
    def read(rows: slice) -> Rows:
        codes, scales = table.unpack(packed.read(rows).reshape(-1, nbytes))
        pairs = codes.reshape(rows.stop - rows.start, -1, 2)
        nibbles = pairs[:, :, 0] | pairs[:, :, 1] << 4
        return Rows(nibbles, scales.reshape(len(pairs), -1, 1), _nothing(pairs, np.int8))

    levels = tuple(table.levels())
    return Stored(Form(LEVEL, _stream(4), 4, table.run, table.run, levels=levels), read)


def _integers(matrix: Tensor, grid: Grid) -> Stored | None:
    assert matrix.encoding
    parts, length, width = matrix.encoding.parts, grid.run_length(matrix.shape), matrix.width
    if (run := math.gcd(length, width, PERIOD)) < 16:
        return None
    if integer.CODES not in parts:
        return _foreign_integers(matrix, grid, run)

    def read(rows: slice) -> Rows:
        row_bytes, height = width * grid.bits // 8, rows.stop - rows.start
        codes = parts[integer.CODES].read(slice(rows.start * row_bytes, rows.stop * row_bytes))
        places = np.arange(rows.start * width, rows.stop * width, run) // length
        touched, places = slice(int(places[0]), int(places[-1]) + 1), places - places[0]
        sides = [parts[integer.SCALES].values(touched)]
        if not grid.symmetric:
            sides.append(-sides[0] * parts[integer.ZEROS].read(touched))
        factors = np.hstack(sides)[places].reshape(height, -1, len(sides))
        return Rows(codes.reshape(height, -1), factors, _nothing(factors, np.int8))

    return Stored(_of_grid(grid, run), read)


def _foreign_integers(matrix: Tensor, grid: Grid, run: int) -> Stored | None:
    """A compressed-tensors folder packs in several ways, so its codes are found from its values."""
    assert matrix.encoding
    parts, length, width = matrix.encoding.parts, grid.run_length(matrix.shape), matrix.width
    if "weight_g_idx" in parts or (width % length and length % width):  # or groups are not runs
        return None
    every = once(lambda: parts["scale"].astype(FLOAT32).numpy().ravel())

    def read(rows: slice) -> Rows:
        scales = every()[np.arange(rows.start * width, rows.stop * width, run) // length, None]
        levels = np.rint(matrix.values(rows).reshape(-1, run) / np.where(scales, scales, 1))
        least = -grid.middle if grid.symmetric else levels.min(1, keepdims=True)
        codes = packing.pack((levels - least).astype(np.uint8).ravel(), grid.bits)
        height = rows.stop - rows.start
        sides = [scales] if grid.symmetric else [scales, scales * least]
        factors = np.hstack(sides).reshape(height, -1, len(sides))
        return Rows(codes.reshape(height, -1), factors, _nothing(factors, np.int8))

    return Stored(_of_grid(grid, run), read)


def _of_grid(grid: Grid, run: int) -> Form:
    kind = TWO_PIECES if 8 % grid.bits else ONE_PIECE
    return Form(kind, _stream(grid.bits), grid.bits, run, run, grid.middle, not grid.symmetric)


def _nf4(matrix: Tensor, scheme: nf4.Nf4) -> Stored:
    width, whole = matrix.width, once(lambda: nf4.codes_and_scales(matrix, scheme))
    run = math.gcd(scheme.block_size, width, PERIOD)

    def read(rows: slice) -> Rows:
        codes, scales = whole()
        places = np.arange(rows.start * width, rows.stop * width, run) // scheme.block_size
        own = codes.reshape(-1, width // 2)[rows]
        return Rows(own, scales[places].reshape(len(own), -1, 1), _nothing(own, np.int8))

    pieces = _stream(4)  # but the first of a byte's two is in its high half
    swapped = tuple(pieces[i ^ 1] for i in range(PERIOD))
    return Stored(Form(LEVEL, swapped, 4, run, run, levels=tuple(nf4.LEVELS)), read)


@functools.cache
def _stream(bits: int) -> tuple[tuple[_Piece, _Piece], ...]:
    """Codes one after another, lowest bit first. One may end in the next byte."""
    mask, places = (1 << bits) - 1 << CODE_SHIFT, (divmod(i * bits, 8) for i in range(PERIOD))
    return tuple(
        (
            (byte, CODE_SHIFT - bit, mask),
            (byte + 1, CODE_SHIFT + 8 - bit, mask) if bit + bits > 8 else (byte, 0, 0),
        )
        for byte, bit in places
    )


@functools.cache
def _planes(layout: Layout) -> tuple[tuple[_Piece, _Piece], ...]:
    """Each block's planes lie one after another."""
    sizes = [layout.length * plane.bits // 8 for plane in layout.planes]

    def piece(index: int, number: int) -> _Piece:
        plane, (block, value) = layout.planes[number], divmod(index, layout.length)
        group, within = divmod(value, plane.stride * 8 // plane.bits)
        place, lane = divmod(within, plane.stride)
        byte = block * sum(sizes) + sum(sizes[:number]) + group * plane.stride + lane
        left = CODE_SHIFT + plane.shift
        return byte, left - place * plane.bits, (1 << plane.bits) - 1 << left

    return tuple((piece(index, 0), piece(index, len(sizes) - 1)) for index in range(PERIOD))


def _nothing(rows: Array, dtype: type[np.generic]) -> Array:
    return np.empty((len(rows), 0, 1), dtype)
