"""Encoding in two steps, for a caller that has a better way than rounding to choose the codes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.codecs import flat, ggml, integer, integer_grid, packing
from afinar.codecs.ggml import BlockType
from afinar.codecs.ggml_codebooks import Codebook
from afinar.codecs.integer_grid import Grid


@dataclass(frozen=True)
class Levels:
    """What a matrix's values may become: scale * code + offset, for a code from 0 to `top`."""

    scales: Array
    offsets: Array
    """Both are float32 [rows, runs in a row]."""
    top: int
    parts: Callable[[Array], dict[str, Tensor]]
    """From a uint8 code for each value to the parts of the encoding."""
    table: Array | None = None
    """If set, a value is scale * table[code]."""
    codebook: Codebook | None = None
    """If set, the codes of each group of values must be chosen together."""


def levels_for(matrix: Tensor, codec: BlockType | Grid, importance: Array) -> Levels:
    """The levels that plain encoding would take. A group must not reach into the next row."""
    if isinstance(codec, BlockType):
        return _of_blocks(matrix, codec, importance)
    return _of_grid(matrix, codec)


def has_codebook(codec: BlockType | Grid) -> bool:
    return isinstance(codec, BlockType) and codec.codebook is not None


def _of_blocks(matrix: Tensor, kind: BlockType, importance: Array) -> Levels:
    encoding = ggml.encode(matrix.astype(FLOAT32), kind, importance).encoding
    assert encoding
    blocks = encoding.parts[ggml.BLOCKS].numpy()
    scales, offsets = (terms.reshape(len(blocks), -1) for terms in kind.terms(blocks.ravel()))

    def parts(codes: Array) -> dict[str, Tensor]:
        kind.put_codes(blocks.ravel(), codes.ravel())
        return {ggml.BLOCKS: Tensor.of(blocks, matrix.label)}

    table = kind.table.levels() if kind.table else None
    return Levels(scales, offsets, kind.top, parts, table, kind.codebook)


def _of_grid(matrix: Tensor, grid: Grid) -> Levels:
    sizes = integer.part_sizes(matrix.shape, matrix.dtype, grid)
    values, length = flat.values(matrix)(0, matrix.size), grid.run_length(matrix.shape)
    scales, zeros = integer_grid.calibrate(values, length, grid, sizes[integer.SCALES][1])

    def parts(codes: Array) -> dict[str, Tensor]:
        packed = packing.pack(codes.ravel(), grid.bits)
        found = {integer.CODES: packed, integer.SCALES: scales, integer.ZEROS: zeros}
        return {
            name: Tensor.of(found[name][:count, None].astype(dtype), matrix.label)
            for name, (count, dtype) in sizes.items()
        }

    shape = matrix.height, -(-matrix.width // length)
    return Levels(
        np.resize(scales, shape), np.resize(-scales * zeros, shape), 2 * grid.middle - 1, parts
    )
