"""Dropout whose mask is a hash of each place, so the backward pass makes it again and keeps none.

torch draws its masks on one thread, which costs GPT-2 a seventh of a step.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline
from afinar.kernels.cpu.launch import arrays, parallel_kernel
from afinar.merging.randomness import uniform


def new_keys() -> Array:
    """For one mask, from torch's generator."""
    return torch.randint(2**32, (2,)).numpy().astype(np.uint32)


class FusedDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        ctx.mask = np.float32(rate), new_keys()
        return _dropped(x, *ctx.mask)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _dropped(dy, *ctx.mask), None


def _dropped(x: Tensor, rate: np.float32, keys: Array) -> Tensor:
    y = x.new_empty(x.shape)
    _drop_rows(rate, keys, *arrays(x, y))
    return y


@parallel_kernel
def _drop_rows(rate: np.float32, keys: Array, x: Array, y: Array) -> None:
    for row in numba.prange(len(x)):
        values = y[row]
        for i in range(values.size):
            values[i] = x[row, i]
        drop(values, np.int64(row) * values.size, rate, keys)


@inline
def drop(values: Array, first: np.int64, rate: np.float32, keys: Array) -> None:
    """In place. `first` is the index of the first value among all that these keys mask."""
    gain, first_key, second_key = np.float32(1) / (np.float32(1) - rate), keys[0], keys[1]
    for i in range(values.size):
        is_kept = uniform(np.uint32(first + i), first_key, second_key) >= rate
        values[i] *= gain if is_kept else np.float32(0)
