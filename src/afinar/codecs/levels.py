"""Encoding in two steps, for a caller that has a better way than rounding to choose the codes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.codecs import flat, ggml, integer, integer_grid, packing
from afinar.codecs.ggml import BlockType
from afinar.codecs.ggml_codebooks import Codebook
from afinar.codecs.ggml_tables import halves, rounded_to_half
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
        encoding = ggml.encode(matrix.astype(FLOAT32), codec, importance).encoding
        assert encoding
        return _of_blocks(encoding.parts[ggml.BLOCKS], codec)
    dtype = integer.part_sizes(matrix.shape, matrix.dtype, codec)[integer.SCALES][1]
    values, length = flat.values(matrix)(0, matrix.size), codec.run_length(matrix.shape)
    return _of_grid(matrix, codec, *integer_grid.calibrate(values, length, codec, dtype))


def levels_in(matrix: Tensor, codec: BlockType | Grid) -> Levels:
    """The levels of a matrix that is already encoded."""
    assert matrix.encoding
    parts = matrix.encoding.parts
    if isinstance(codec, BlockType):
        return _of_blocks(parts[ggml.BLOCKS], codec)
    scales = parts[integer.SCALES].numpy().astype(np.float32).ravel()
    if codec.symmetric:
        return _of_grid(matrix, codec, scales, np.full(len(scales), codec.middle, np.float32))
    return _of_grid(matrix, codec, scales, parts[integer.ZEROS].numpy().ravel().astype(np.float32))


def has_codebook(codec: BlockType | Grid) -> bool:
    return isinstance(codec, BlockType) and codec.codebook is not None


def block_length(codec: BlockType | Grid, shape: tuple[int, ...]) -> int:
    """How many of the flattened values `rescaled` multiplies by each gain."""
    return codec.length if isinstance(codec, BlockType) else codec.run_length(shape)


def can_rescale(codec: BlockType | Grid) -> bool:
    return not isinstance(codec, BlockType) or bool(codec.factors)


def rescaled(parts: dict[str, Tensor], codec: BlockType | Grid, gains: Array) -> dict[str, Tensor]:
    """An encoding with each block's values times its gain, but for the rounding of its scales."""
    if not isinstance(codec, BlockType):
        old = parts[integer.SCALES]
        scales = old.numpy().astype(np.float32) * gains[:, None]
        return parts | {integer.SCALES: Tensor.of(scales.astype(old.dtype), old.label)}
    old = parts[ggml.BLOCKS]
    blocks = old.numpy().reshape(-1, codec.nbytes).copy()
    for byte in codec.factors:
        factors = rounded_to_half(halves(blocks, byte) * gains[:, None])
        blocks[:, byte : byte + 2] = factors.view(np.uint8)
    return {ggml.BLOCKS: Tensor.of(blocks.reshape(old.shape), old.label)}


def _of_blocks(packed: Tensor, kind: BlockType) -> Levels:
    blocks = packed.numpy()
    scales, offsets = (terms.reshape(len(blocks), -1) for terms in kind.terms(blocks.ravel()))

    def parts(codes: Array) -> dict[str, Tensor]:
        kind.put_codes((filled := blocks.copy()).ravel(), codes.ravel())
        return {ggml.BLOCKS: Tensor.of(filled, packed.label)}

    table = kind.table.levels() if kind.table else None
    return Levels(scales, offsets, kind.top, parts, table, kind.codebook)


def _of_grid(matrix: Tensor, grid: Grid, scales: Array, zeros: Array) -> Levels:
    sizes = integer.part_sizes(matrix.shape, matrix.dtype, grid)
    length = grid.run_length(matrix.shape)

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
