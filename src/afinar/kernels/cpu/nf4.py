"""plain/nf4.py in one pass."""

import numba
import torch
from torch import Tensor

from afinar.checkpoint import Array
from afinar.kernels.cpu.launch import arrays, parallel_kernel


def decode(blocks: Tensor, scales: Tensor, pairs: Tensor, dtype: torch.dtype) -> Tensor:
    values = scales.new_empty(len(blocks), 2 * blocks.shape[1])
    _decode(*arrays(blocks, scales, pairs.view(torch.int64).ravel(), values))
    return values.to(dtype)


@parallel_kernel
def _decode(blocks: Array, scales: Array, pairs: Array, values: Array) -> None:
    """`pairs` has each byte's two floats as one word, so that they take one load and one store."""
    words = values.view(pairs.dtype)
    for block in numba.prange(len(blocks)):
        for i in range(blocks.shape[1]):
            words[block, i] = pairs[blocks[block, i]]
        for i in range(values.shape[1]):
            values[block, i] *= scales[block]
