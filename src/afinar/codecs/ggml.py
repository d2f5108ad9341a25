"""ggml's block types as a table, and lazy tensors that are stored in them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array, Encoding, Tensor
from afinar.checkpoint.dtypes import FLOAT32, UINT8
from afinar.codecs import ggml_linear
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
    encode: Callable[[Array, Array], int]
    """Fills uint8 blocks from float32 values, both flat. Counts scales too large for float16."""
    decode: Callable[[Array, Array], None]


BLOCK_TYPES = {
    row.name: row
    for row in (
        BlockType("q4_0", 2, 32, 18, ggml_linear.encode_q4_0, ggml_linear.decode_q4_0),
        BlockType("q8_0", 8, 32, 34, ggml_linear.encode_q8_0, ggml_linear.decode_q8_0),
    )
}


def encode(tensor: Tensor, kind: BlockType) -> Tensor:
    """`tensor` quantized. Its rows must be a whole number of blocks."""
    row_bytes = tensor.width // kind.length * kind.nbytes

    def read(rows: slice) -> Array:
        values = tensor.values(rows).astype(np.float32, copy=False)
        blocks = np.empty((len(values), row_bytes), np.uint8)
        if kind.encode(values.ravel(), blocks.ravel()):
            raise InputError(
                f"{tensor.label} has values too large for {kind.name}, whose scales are float16."
            )
        return blocks

    return decode(Tensor((*tensor.shape[:-1], row_bytes), UINT8, read, tensor.label), kind)


def decode(blocks: Tensor, kind: BlockType) -> Tensor:
    """The tensor that `blocks` encode."""
    width = blocks.width // kind.nbytes * kind.length

    def read(rows: slice) -> Array:
        packed = blocks.read(rows)
        values = np.empty((len(packed), width), np.float32)
        kind.decode(packed.ravel(), values.ravel())
        return values

    encoding = Encoding(kind.name, {BLOCKS: blocks})
    return Tensor((*blocks.shape[:-1], width), FLOAT32, read, blocks.label, encoding)
