"""ggml's block types as a table, and lazy tensors that are stored in them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from afinar.checkpoint import Array, Encoding, Tensor
from afinar.checkpoint.dtypes import FLOAT32, UINT8
from afinar.codecs import (
    codebook_search,
    ggml_blocks,
    ggml_codebooks,
    ggml_layouts,
    ggml_mxfp4,
    ggml_q8,
    ggml_read_only,
    ggml_tables,
)
from afinar.codecs.error import Observer
from afinar.codecs.ggml_codebooks import Codebook
from afinar.codecs.ggml_layouts import Layout
from afinar.codecs.ggml_tables import Table
from afinar.errors import InputError

BLOCKS = "blocks"
"""The one part of a ggml encoding: uint8 [..., bytes in a row]."""

Encoder = Callable[[Array, Array | None], Array]
"""From a float32 matrix, and perhaps the importance of each column, to uint8 blocks."""


@dataclass(frozen=True)
class BlockFormat:
    """A type that can be read."""

    name: str
    code: int
    """Its number in a GGUF file."""
    length: int
    """Values in a block."""
    nbytes: int
    decode: Callable[[Array], Array]
    layout: Layout | None = field(default=None, kw_only=True)
    table: Table | None = field(default=None, kw_only=True)
    """Set if a code stands for one of a table's levels, and not for itself."""


@dataclass(frozen=True)
class BlockType(BlockFormat):
    """A type that can be written too."""

    encode: Encoder
    terms: Callable[[Array], tuple[Array, Array]]
    """From blocks to each run's scale and offset, where value = scale * code + offset."""
    put_codes: Callable[[Array, Array], None]
    """Gives blocks other codes, which run from 0 to `top`."""
    top: int
    codebook: Codebook | None = None
    """Set if only some combinations of codes can be stored."""

    @property
    def has_zero(self) -> bool:
        return not self.table or 0 in self.table.levels()

    @property
    def factors(self) -> tuple[int, ...]:
        """Where a block has the float16s that all its values are proportional to, in bytes."""
        if self.layout:
            fields = self.layout.record.fields
            assert fields
            return tuple(fields[name][1] for name in "dm" if name in fields)
        return () if self.name == "mxfp4" else (0,)  # whose scale is a power of two


def _laid_out(name: str, code: int, layout: Layout, search: bool = False) -> BlockType:
    return BlockType(
        name,
        code,
        layout.length,
        layout.record.itemsize,
        partial(ggml_blocks.decode, layout),
        partial(ggml_blocks.encode, layout, search),
        partial(ggml_blocks.terms, layout),
        partial(ggml_blocks.put_codes, layout),
        layout.levels - 1,
        layout=layout,
    )


def _tabled(name: str, code: int, length: int, nbytes: int, table: Table) -> BlockFormat:
    decode = partial(ggml_tables.decode, table, nbytes)
    return BlockFormat(name, code, length, nbytes, decode, table=table)


def _writable(
    kind: BlockFormat,
    encode: Encoder,
    put_codes: Callable[[Array, Array], None],
    codebook: Codebook | None = None,
) -> BlockType:
    assert kind.table
    return BlockType(
        **vars(kind),
        encode=encode,
        terms=partial(ggml_tables.terms, kind.table, kind.nbytes),
        put_codes=put_codes,
        top=ggml_tables.SIZE - 1,
        codebook=codebook,
    )


def _mxfp4(search: bool = False) -> BlockType:
    kind = _tabled("mxfp4", 39, ggml_mxfp4.LENGTH, ggml_mxfp4.NBYTES, ggml_mxfp4.TABLE)
    return _writable(kind, partial(ggml_mxfp4.encode, search), ggml_mxfp4.put_codes)


def _iq4(name: str, code: int, layout: Layout) -> BlockType:
    assert layout.table
    table = Table(layout.table, layout.run, partial(ggml_blocks.unpack, layout))
    return _writable(
        _tabled(name, code, layout.length, layout.record.itemsize, table),
        partial(ggml_blocks.encode, layout, True),
        partial(ggml_blocks.put_codes, layout),
    )


def _of_codebook(code: int, book: Codebook) -> BlockType:
    table = Table(book.levels, book.run, book.unpack)
    kind = _tabled(book.name, code, ggml_codebooks.LENGTH, book.nbytes, table)
    return _writable(kind, partial(codebook_search.encode, book), book.put_codes, book)


_Q8_0 = BlockType(
    "q8_0",
    8,
    ggml_q8.LENGTH,
    ggml_q8.NBYTES,
    ggml_q8.decode,
    ggml_q8.encode,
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
        _of_codebook(16, ggml_codebooks.IQ2_XXS),
        _of_codebook(17, ggml_codebooks.IQ2_XS),
        _of_codebook(18, ggml_codebooks.IQ3_XXS),
        _iq4("iq4_nl", 20, ggml_layouts.IQ4_NL),
        _of_codebook(21, ggml_codebooks.IQ3_S),
        _of_codebook(22, ggml_codebooks.IQ2_S),
        _iq4("iq4_xs", 23, ggml_layouts.IQ4_XS),
        _mxfp4(),
    )
}

READABLE = {
    row.name: row
    for row in (
        *BLOCK_TYPES.values(),
        BlockFormat("q8_1", 9, 32, 36, partial(ggml_read_only.decode_q8, np.float16, 32, 36)),
        BlockFormat("q8_k", 15, 256, 292, partial(ggml_read_only.decode_q8, np.float32, 256, 292)),
        _tabled("iq1_s", 19, 256, 50, ggml_read_only.IQ1_S),
        _tabled("iq1_m", 29, 256, 56, ggml_read_only.IQ1_M),
        _tabled("tq1_0", 34, 256, 54, ggml_read_only.TQ1_0),
        _tabled("tq2_0", 35, 256, 66, ggml_read_only.TQ2_0),
        _tabled("nvfp4", 40, 64, 36, ggml_read_only.NVFP4),
        _tabled("q1_0", 41, 128, 18, ggml_read_only.Q1_0),
        _tabled("q2_0", 42, 64, 18, ggml_read_only.Q2_0),
        BlockFormat("f8_e4m3", 43, 1, 1, ggml_read_only.decode_f8_e4m3),
    )
}

SEARCHING = BLOCK_TYPES | {
    "q4_0": _laid_out("q4_0", 2, ggml_layouts.Q4_0, search=True),
    "q4_1": _laid_out("q4_1", 3, ggml_layouts.Q4_1, search=True),
    "q5_0": _laid_out("q5_0", 6, ggml_layouts.Q5_0, search=True),
    "q5_1": _laid_out("q5_1", 7, ggml_layouts.Q5_1, search=True),
    "mxfp4": _mxfp4(search=True),
}
"""`BLOCK_TYPES`, where the plain ones search for their scales as the K types do."""

FALLBACKS = {
    "q2_k": SEARCHING["q4_0"],
    "q3_k": SEARCHING["q4_0"],
    "q4_k": SEARCHING["q5_0"],
    "q5_k": SEARCHING["q5_1"],
    "q6_k": SEARCHING["q8_0"],
    **dict.fromkeys(
        ("iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_xs"), SEARCHING["iq4_nl"]
    ),
}
"""llama-quantize's types for rows that do not divide by 256."""

NEED_IMPORTANCE = frozenset({"iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs"})
"""Without an importance matrix these ruin a model, and llama-quantize refuses them."""


def encode(
    tensor: Tensor,
    kind: BlockType,
    importance: Array | None = None,
    observe: Observer | None = None,
) -> Tensor:
    """`tensor` quantized. Its rows must be a whole number of blocks.

    `importance` is float32, and weighs the squared error in each column. For a stack it may be
    [matrices, columns].
    """
    row_bytes = tensor.width // kind.length * kind.nbytes

    def blocks_of(values: Array, start: int) -> Array:
        if importance is None or importance.ndim == 1:
            return kind.encode(values, importance)
        height = tensor.shape[-2]
        pieces = np.split(values, range(height - start % height, len(values), height))
        pairs = zip(pieces, importance[start // height :], strict=False)
        return np.concatenate([kind.encode(piece, own).ravel() for piece, own in pairs])

    def read(rows: slice) -> Array:
        values = tensor.values(rows).astype(np.float32, copy=False)
        try:
            blocks = blocks_of(values, rows.start)
        except OverflowError:
            raise InputError(
                f"{tensor.label} has values too large for {kind.name}, whose scales are float16."
            ) from None
        if observe:
            observe(rows.start * tensor.width, values, kind.decode(blocks.ravel()))
        return blocks.reshape(len(values), row_bytes)

    return decode(Tensor((*tensor.shape[:-1], row_bytes), UINT8, read, tensor.label), kind)


def decode(blocks: Tensor, kind: BlockFormat) -> Tensor:
    """The tensor that `blocks` encode."""
    width = blocks.width // kind.nbytes * kind.length

    def read(rows: slice) -> Array:
        packed = blocks.read(rows)
        return kind.decode(packed.ravel()).reshape(len(packed), width)

    encoding = Encoding(kind.name, {BLOCKS: blocks})
    return Tensor((*blocks.shape[:-1], width), FLOAT32, read, blocks.label, encoding)
