"""plain/logits.py in two passes over each row, while it is in the cache."""

import numba
from torch import Tensor

from afinar.checkpoint import Array
from afinar.kernels.cpu import softmax
from afinar.kernels.cpu.launch import LOG2_E, arrays, parallel_kernel


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`logits` must be contiguous."""
    tops, sums = logits.new_empty(2, len(logits))
    _exponentiate(*arrays(logits, tops, sums))
    return tops[:, None], sums[:, None]


@parallel_kernel
def _exponentiate(logits: Array, tops: Array, sums: Array) -> None:
    for row in numba.prange(len(logits)):
        softmax.exponentiate(logits[row:][:1], logits.shape[1], LOG2_E, tops[row:], sums[row:])
