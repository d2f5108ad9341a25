"""MXFP4 as gpt-oss is published: each stack of experts is its `_blocks` and its `_scales`.

The blocks are [experts, outputs, blocks, 16] bytes, in which neighbouring values share a byte.
They are repacked as ggml's, so that a GGUF file gets the very codes that were trained.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.dtypes import BFLOAT16, UINT8
from afinar.checkpoint.views import transposed
from afinar.codecs import ggml
from afinar.errors import InputError

METHOD = "mxfp4"

_BLOCKS, _SCALES = "_blocks", "_scales"
_CODE_BYTES = 16
_LARGEST_EXPONENT = 252
"""Above this, a block's largest value overflows float32. 255 is the format's NaN."""


def join(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With one tensor for each pair, which is [experts, inputs, outputs] as in transformers."""
    joined = dict(tensors)
    packed = (name for name in tensors if name.endswith((_BLOCKS, _SCALES)))
    for name in dict.fromkeys(name[: -len(_BLOCKS)] for name in packed):
        blocks, scales = (joined.pop(name + ending, None) for ending in (_BLOCKS, _SCALES))
        if not (
            blocks
            and scales
            and blocks.dtype == scales.dtype == UINT8
            and len(scales.shape) == 3
            and blocks.shape == (*scales.shape, _CODE_BYTES)
        ):
            raise InputError(
                f"{name} is corrupt: MXFP4 needs bytes in {_BLOCKS}, and one in {_SCALES} for "
                f"every {_CODE_BYTES} of them. They are {blocks} and {scales}."
            )
        values = ggml.decode(_repacked(blocks, scales), ggml.BLOCK_TYPES[METHOD])
        joined[name] = transposed(replace(values, dtype=BFLOAT16))  # which holds them exactly
    return joined


def _repacked(blocks: Tensor, scales: Tensor) -> Tensor:
    *stack, count = scales.shape

    def read(rows: slice) -> Array:
        exponents = scales.read(rows).reshape(-1)
        if exponents.max(initial=0) > _LARGEST_EXPONENT:
            raise InputError(f"{scales.label} has a scale that is NaN or too large for float32.")
        codes = blocks.read(slice(rows.start * count, rows.stop * count))
        # ggml's byte j holds values j and j + 16.
        first, second = codes[:, :8], codes[:, 8:]
        packed = np.empty((len(codes), 1 + _CODE_BYTES), UINT8)
        packed[:, 0] = exponents
        packed[:, 1::2] = (first & 15) | (second << 4)
        packed[:, 2::2] = (first >> 4) | (second & 240)
        return packed.reshape(rows.stop - rows.start, count * (1 + _CODE_BYTES))

    return Tensor((*stack, count * (1 + _CODE_BYTES)), UINT8, read, blocks.label)
