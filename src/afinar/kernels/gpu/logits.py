"""plain/logits.py in two passes over each row, which stays in its own dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afinar.kernels.gpu.launch import launch

_LANES = 4096


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`logits` must be contiguous."""
    count, width = logits.shape
    tops, sums = (logits.new_empty(count, 1, dtype=torch.float32) for _ in range(2))
    launch(_exponentiate, (count,), logits, tops, sums, width, _LANES, num_warps=8)
    return tops, sums


@triton.jit
def _exponentiate(logits, tops, sums, WIDTH: tl.constexpr, LANES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, LANES)
    first = logits + row * WIDTH + lanes
    largest = tl.full([LANES], -float("inf"), tl.float32)
    for start in range(0, WIDTH, LANES):
        found = tl.load(first + start, start + lanes < WIDTH, -float("inf")).to(tl.float32)
        largest = tl.maximum(largest, found)
    top, total = tl.max(largest, 0), tl.zeros([LANES], tl.float32)
    for start in range(0, WIDTH, LANES):
        found = tl.load(first + start, start + lanes < WIDTH, -float("inf")).to(tl.float32)
        powers = tl.exp(found - top)
        tl.store(first + start, powers, start + lanes < WIDTH)
        total += powers
    tl.store(tops + row, top)
    tl.store(sums + row, tl.sum(total, 0))
