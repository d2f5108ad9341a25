"""plain/nf4.py in one pass, which reads half a byte for each weight and writes it once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afinar.kernels.gpu.launch import launch

_BYTES = 1024


def decode(blocks: Tensor, scales: Tensor, pairs: Tensor, dtype: torch.dtype) -> Tensor:
    count, width = blocks.shape
    values, rows = blocks.new_empty(count, 2 * width, dtype=dtype), max(1, _BYTES // width)
    inputs = (x.contiguous() for x in (blocks, scales, pairs))
    launch(_decode, (triton.cdiv(count, rows),), values, *inputs, count, width, rows)
    return values


@triton.jit(do_not_specialize=["count"])
def _decode(values, blocks, scales, pairs, count, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """A block's size is a power of two."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = rows < count
    codes = tl.load(blocks + rows * WIDTH + tl.arange(0, WIDTH)[None, :], inside, 0).to(tl.int32)
    # The first 16 pairs end in the 16 levels, and so few stay in one line of the cache.
    high, low = tl.load(pairs + 2 * (codes >> 4) + 1), tl.load(pairs + 2 * (codes & 15) + 1)
    decoded = tl.interleave(high, low) * tl.load(scales + rows, inside, 0.0)
    tl.store(values + rows * 2 * WIDTH + tl.arange(0, 2 * WIDTH)[None, :], decoded, inside)
