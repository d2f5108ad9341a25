"""ggml's block types as a table, and lazy tensors that are stored in them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from afinar.checkpoint import Array, Encoding, Tensor
from afinar.checkpoint.dtypes import FLOAT32, UINT8
from afinar.codecs import ggml_blocks, ggml_layouts, ggml_mxfp4, ggml_q8, ggml_tables
from afinar.codecs.error import Observer
from afinar.errors import InputError

BLOCKS = "blocks"
"""The one part of a ggml encoding: uint8 [..., bytes in a row]."""


@dataclass(frozen=True)
class BlockType:
    name: str
    code: int
    """Its number in a GGUF file."""
    length: int
    """Values in a block."""
    nbytes: int
    encode: Callable[[Array, Array | None], Array]
    """From a float32 matrix, and perhaps the importance of each column, to uint8 blocks."""
    decode: Callable[[Array], Array]
    terms: Callable[[Array], tuple[Array, Array]]
    """From blocks to each run's scale and offset, where value = scale * code + offset."""
    put_codes: Callable[[Array, Array], None]
    """Gives blocks other codes, which run from 0 to `top`."""
    top: int
    layout: ggml_layouts.Layout | None = None
    table: ggml_tables.Table | None = None
    """Set if a code stands for one of a table's levels, and not for itself."""


def _laid_out(name: str, code: int, layout: ggml_layouts.Layout, search: bool = False) -> BlockType:
    return BlockType(
        name,
        code,
        layout.length,
        layout.record.itemsize,
        partial(ggml_blocks.encode, layout, search),
        partial(ggml_blocks.decode, layout),
        partial(ggml_blocks.terms, layout),
        partial(ggml_blocks.put_codes, layout),
        layout.levels - 1,
        layout,
    )


def _mxfp4(search: bool = False) -> BlockType:
    table, nbytes = ggml_mxfp4.TABLE, ggml_mxfp4.NBYTES

    def terms(packed: Array) -> tuple[Array, Array]:
        scales = table.unpack(packed.reshape(-1, nbytes))[1]
        return scales, np.zeros_like(scales)

    return BlockType(
        "mxfp4",
        39,
        ggml_mxfp4.LENGTH,
        nbytes,
        partial(ggml_mxfp4.encode, search),
        partial(ggml_tables.decode, table, nbytes),
        terms,
        ggml_mxfp4.put_codes,
        ggml_tables.SIZE - 1,
        table=table,
    )


_Q8_0 = BlockType(
    "q8_0",
    8,
    ggml_q8.LENGTH,
    ggml_q8.NBYTES,
    ggml_q8.encode,
    ggml_q8.decode,
    ggml_q8.terms,
    ggml_q8.put_codes,
    2 * ggml_q8.REACH,
)

BLOCK_TYPES = {
    row.name: row
    for row in (
        _laid_out("q4_0", 2, ggml_layouts.Q4_0),
        _laid_out("q4_1", 3, ggml_layouts.Q4_1),
        _laid_out("q5_0", 6, ggml_layouts.Q5_0),
        _laid_out("q5_1", 7, ggml_layouts.Q5_1),
        _Q8_0,
        _laid_out("q2_k", 10, ggml_layouts.Q2_K),
        _laid_out("q3_k", 11, ggml_layouts.Q3_K),
        _laid_out("q4_k", 12, ggml_layouts.Q4_K),
        _laid_out("q5_k", 13, ggml_layouts.Q5_K),
        _laid_out("q6_k", 14, ggml_layouts.Q6_K),
        _mxfp4(),
    )
}

SEARCHING = BLOCK_TYPES | {
    "q4_0": _laid_out("q4_0", 2, ggml_layouts.Q4_0, search=True),
    "q4_1": _laid_out("q4_1", 3, ggml_layouts.Q4_1, search=True),
    "q5_0": _laid_out("q5_0", 6, ggml_layouts.Q5_0, search=True),
    "q5_1": _laid_out("q5_1", 7, ggml_layouts.Q5_1, search=True),
    "mxfp4": _mxfp4(search=True),
}
"""The same types, where the plain ones search for their scales as the K types do."""

FALLBACKS = {
    "q2_k": SEARCHING["q4_0"],
    "q3_k": SEARCHING["q4_0"],
    "q4_k": SEARCHING["q5_0"],
    "q5_k": SEARCHING["q5_1"],
    "q6_k": SEARCHING["q8_0"],
}
"""llama-quantize's types for rows that do not divide by 256."""


def encode(
    tensor: Tensor,
    kind: BlockType,
    importance: Array | None = None,
    observe: Observer | None = None,
) -> Tensor:
    """`tensor` quantized. Its rows must be a whole number of blocks.

    `importance` is float32, and weighs the squared error in each column.
    """
    row_bytes = tensor.width // kind.length * kind.nbytes

    def read(rows: slice) -> Array:
        values = tensor.values(rows).astype(np.float32, copy=False)
        try:
            blocks = kind.encode(values, importance)
        except OverflowError:
            raise InputError(
                f"{tensor.label} has values too large for {kind.name}, whose scales are float16."
            ) from None
        if observe:
            observe(rows.start * tensor.width, values, kind.decode(blocks.ravel()))
        return blocks.reshape(len(values), row_bytes)

    return decode(Tensor((*tensor.shape[:-1], row_bytes), UINT8, read, tensor.label), kind)


def decode(blocks: Tensor, kind: BlockType) -> Tensor:
    """The tensor that `blocks` encode."""
    width = blocks.width // kind.nbytes * kind.length

    def read(rows: slice) -> Array:
        packed = blocks.read(rows)
        return kind.decode(packed.ravel()).reshape(len(packed), width)

    encoding = Encoding(kind.name, {BLOCKS: blocks})
    return Tensor((*blocks.shape[:-1], width), FLOAT32, read, blocks.label, encoding)
