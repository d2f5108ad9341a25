"""RMSNorm, activations and rotation as float32 kernels: one pass over memory each way."""

import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline
from afinar.kernels.cpu.launch import (
    LOG2_E,
    arrays,
    exp2,
    parallel_kernel,
    strict_parallel_kernel,
    strided_arrays,
)

_GELU_A = np.float32(2 * math.sqrt(2 / math.pi))
_GELU_B = _GELU_A * np.float32(0.044715)


class FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        y, r = x.new_empty(x.shape), x.new_empty(len(x))
        _normalise(np.float32(epsilon), *arrays(x, weight, y, r))
        ctx.save_for_backward(x, weight, r)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        dx = dy.new_empty(dy.shape)
        _normalise_backward(*arrays(*ctx.saved_tensors, dy, dx))
        return dx, None, None


class FusedSwiGlu(torch.autograd.Function):
    """With s = sigmoid(gate):  d_up = dy·gate·s,  d_gate = dy·up·s·(1 + gate·(1 − s))."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        y = both.new_empty(len(both), both.shape[1] // 2)
        _gate(*arrays(both, y))
        ctx.save_for_backward(both)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        d_both = dy.new_empty(both.shape)
        _gate_backward(*arrays(both, dy, d_both))
        return d_both


class FusedGelu(torch.autograd.Function):
    """x·s, with s = sigmoid(u) and u = x·(a + b·x²):  dx = dy·s·(1 + x·(1 − s)·(a + 3b·x²))."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        _gelu(*arrays(x, y))
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        dx = dy.new_empty(dy.shape)
        _gelu_backward(*arrays(*ctx.saved_tensors, dy, dx))
        return dx


class FusedRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y, ctx.waves = x.new_empty(x.shape), arrays(cos, sin)
        _rotate(np.float32(1), *ctx.waves, *strided_arrays(x), *arrays(y))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        dx = dy.new_empty(dy.shape)
        _rotate(np.float32(-1), *ctx.waves, *strided_arrays(dy), *arrays(dx))
        return dx, None, None


@strict_parallel_kernel
def _rotate(direction: np.float32, cos: Array, sin: Array, x: Array, y: Array) -> None:
    half = np.uint64(cos.shape[2])
    for row in numba.prange(len(x)):
        for head in range(x.shape[1]):
            for i in range(half):
                first, second = x[row, head, i], x[row, head, half + i]
                c, s = cos[row, 0, i], sin[row, 0, i] * direction
                y[row, head, i], y[row, head, half + i] = (
                    first * c - second * s,
                    second * c + first * s,
                )


@parallel_kernel
def _normalise(epsilon: np.float32, x: Array, weight: Array, y: Array, r: Array) -> None:
    for row in numba.prange(len(x)):
        squares = np.float32(0)
        for i in range(weight.size):
            squares += x[row, i] * x[row, i]
        r[row] = scale = np.float32(1) / np.sqrt(squares / np.float32(weight.size) + epsilon)
        for i in range(weight.size):
            y[row, i] = x[row, i] * scale * weight[i]


@parallel_kernel
def _normalise_backward(x: Array, weight: Array, r: Array, dy: Array, dx: Array) -> None:
    for row in numba.prange(len(x)):
        scale, total = r[row], np.float32(0)
        for i in range(weight.size):
            total += dy[row, i] * weight[i] * x[row, i]
        along = total * scale * scale / np.float32(weight.size)
        for i in range(weight.size):
            dx[row, i] = scale * (dy[row, i] * weight[i] - x[row, i] * along)


@inline
def _sigmoid(x: np.float32) -> np.float32:
    small = exp2(-abs(x) * LOG2_E)
    return (np.float32(1) if x > 0 else small) / (np.float32(1) + small)


@parallel_kernel
def _gate(both: Array, y: Array) -> None:
    width = y.shape[1]
    for row in numba.prange(len(y)):
        gate, up, out = both[row, :width], both[row, width:], y[row]
        for i in range(width):
            out[i] = gate[i] * _sigmoid(gate[i]) * up[i]


@parallel_kernel
def _gate_backward(both: Array, dy: Array, d_both: Array) -> None:
    width, one = dy.shape[1], np.float32(1)
    for row in numba.prange(len(dy)):
        gate, up = both[row, :width], both[row, width:]
        d_gate, d_up = d_both[row, :width], d_both[row, width:]
        for i in range(width):
            s = _sigmoid(gate[i])
            passed = dy[row, i] * s
            d_gate[i], d_up[i] = passed * up[i] * (one + gate[i] * (one - s)), passed * gate[i]


@parallel_kernel
def _gelu(x: Array, y: Array) -> None:
    for row in numba.prange(len(x)):
        values, out = x[row], y[row]
        for i in range(values.size):
            out[i] = values[i] * _sigmoid(values[i] * (_GELU_A + _GELU_B * values[i] * values[i]))


@parallel_kernel
def _gelu_backward(x: Array, dy: Array, dx: Array) -> None:
    one, three = np.float32(1), np.float32(3)
    for row in numba.prange(len(x)):
        values, upstream, out = x[row], dy[row], dx[row]
        for i in range(values.size):
            cubic = _GELU_B * values[i] * values[i]
            s = _sigmoid(values[i] * (_GELU_A + cubic))
            out[i] = upstream[i] * s * (one + values[i] * (one - s) * (_GELU_A + three * cubic))
