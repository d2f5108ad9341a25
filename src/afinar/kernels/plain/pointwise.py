"""RMSNorm, SwiGLU and rotation, each in as few passes over memory as torch allows."""

from typing import Any

import torch
from torch import Tensor


class RmsNorm(torch.autograd.Function):
    """With r = 1/rms(x) and g = dy·weight:  dx = r·g − x·r³·mean(g·x)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        precise = torch.promote_types(x.dtype, torch.float32)
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=precise)
        r = (norms.square() / x.shape[-1] + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, r)
        normalised: Tensor = (x * r).to(x.dtype)
        return normalised.mul_(weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        x, weight, r = ctx.saved_tensors
        g = dy * weight
        along = (g * x).sum(-1, keepdim=True, dtype=r.dtype) * r**3 / x.shape[-1]
        return g.mul_(r).addcmul_(x, along, value=-1), None, None


class SwiGlu(torch.autograd.Function):
    """Both gradients go straight into the two halves of one tensor."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, up = both.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        d_both = torch.empty_like(both)
        (gate, up), (d_gate, d_up) = both.chunk(2, dim=-1), d_both.chunk(2, dim=-1)
        torch.ops.aten.silu.out(gate, out=d_up).mul_(dy)
        torch.ops.aten.silu_backward.grad_input(dy, gate, grad_input=d_gate).mul_(up)
        return d_both


class Rotate(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(dy, cos, -sin), None, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    (first, second), (new_first, new_second) = x.chunk(2, dim=-1), out.chunk(2, dim=-1)
    torch.mul(first, cos, out=new_first).addcmul_(second, sin, value=-1)
    torch.mul(second, cos, out=new_second).addcmul_(first, sin)
    return out
