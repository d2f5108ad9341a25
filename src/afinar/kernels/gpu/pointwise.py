"""plain/pointwise.py in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from afinar.kernels.gpu.launch import launch, strided

_VALUES = 1024  # about so many for each program


class FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x, weight = x.contiguous(), weight.contiguous()
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _normalised(x, weight, None, epsilon)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        return _normalised(x, weight, dy.contiguous(), ctx.epsilon), None, None


def _normalised(x: Tensor, weight: Tensor, dy: Tensor | None, epsilon: float) -> Tensor:
    out, (count, width) = torch.empty_like(x), x.shape
    lanes = triton.next_power_of_2(width)
    rows = max(1, _VALUES // lanes)
    grid, warps = (triton.cdiv(count, rows),), 8 if lanes > 2048 else 4
    launch(_rms_norm, grid, x, weight, dy, out, count, epsilon, width, lanes, rows, num_warps=warps)
    return out


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    xs, gains, dys, out, count, epsilon,
    WIDTH: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """With `dys` it gives the gradient."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, LANES)[None, :]
    places, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    x, gain = _floats(xs + places, inside), _floats(gains + columns, columns < WIDTH)
    r = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    if dys is None:
        tl.store(out + places, x * r * gain, inside)
    else:
        g = _floats(dys + places, inside) * gain
        along = tl.sum(g * x, 1)[:, None] / WIDTH
        tl.store(out + places, r * (g - x * r * r * along), inside)


class FusedSwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        both = both.contiguous()
        ctx.save_for_backward(both)
        return _gated(both, None, both.new_empty(len(both), both.shape[1] // 2))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        return _gated(both, dy.contiguous(), torch.empty_like(both))


def _gated(both: Tensor, dy: Tensor | None, out: Tensor) -> Tensor:
    width = both.shape[1] // 2
    launch(_swiglu, (len(both), triton.cdiv(width, _VALUES)), both, dy, out, width, _VALUES)
    return out


@triton.jit
def _swiglu(both, dys, out, WIDTH: tl.constexpr, LANES: tl.constexpr):
    """With `dys` it gives the gradient."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    narrow, wide, inside = row * WIDTH + columns, 2 * row * WIDTH + columns, columns < WIDTH
    gate, up = _floats(both + wide, inside), _floats(both + wide + WIDTH, inside)
    share = tl.sigmoid(gate)
    if dys is None:
        tl.store(out + narrow, gate * share * up, inside)
    else:
        dy = _floats(dys + narrow, inside)
        tl.store(out + wide, dy * up * share * (1 + gate * (1 - share)), inside)
        tl.store(out + wide + WIDTH, dy * gate * share, inside)


class FusedRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(dy, cos, sin, -1.0), None, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    x, cos, sin = strided(x, cos, sin)
    out, (tokens, heads, size) = x.new_empty(x.shape), x.shape
    lanes = triton.next_power_of_2(size // 2)
    rows = max(1, _VALUES // lanes)
    strides = *x.stride()[:2], cos.stride(0), sin.stride(0)
    grid = tokens, triton.cdiv(heads, rows)
    launch(_rotate, grid, x, cos, sin, out, *strides, sign, heads, size // 2, lanes, rows)
    return out


@triton.jit
def _rotate(
    xs, cosines, sines, out, x_token, x_head, cos_token, sin_token, sign,
    HEADS: tl.constexpr, HALF: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    heads = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (heads < HEADS) & (columns < HALF)
    cos = _floats(cosines + token * cos_token + columns, columns < HALF)
    sin = _floats(sines + token * sin_token + columns, columns < HALF) * sign
    source = xs + token * x_token + heads * x_head + columns
    first, second = _floats(source, inside), _floats(source + HALF, inside)
    target = out + (token * HEADS + heads) * 2 * HALF + columns
    tl.store(target, first * cos - second * sin, inside)
    tl.store(target + HALF, second * cos + first * sin, inside)


@triton.jit
def _floats(pointers, inside):
    return tl.load(pointers, inside, 0.0).to(tl.float32)
