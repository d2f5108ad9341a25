"""Decoding four-bit codes."""

import torch
from torch import Tensor


def decode(blocks: Tensor, scales: Tensor, pairs: Tensor, dtype: torch.dtype) -> Tensor:
    """[blocks, values] from [blocks, bytes]. `pairs` is [256, 2]: each byte's two levels."""
    return pairs[blocks.int()].flatten(1).mul_(scales[:, None]).to(dtype)
