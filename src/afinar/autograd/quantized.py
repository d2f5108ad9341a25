"""A frozen weight that stays in four bits, and quantization that a gradient passes through."""

import functools
from dataclasses import dataclass
from typing import Any

import numba
import torch
from torch import Tensor

from afinar.autograd import integers
from afinar.autograd.cpu import arrays, parallel_kernel
from afinar.checkpoint import Array
from afinar.checkpoint import Tensor as Stored
from afinar.codecs import nf4


@dataclass(frozen=True)
class Nf4Weight:
    """A `Frozen` matrix in NF4. Each product decodes it anew, so the tape holds nothing of it."""

    codes: Tensor
    """uint8: two values each, row after row, the first in the high half."""
    scales: Tensor
    """float32: one for each block of values."""
    inputs: int
    product_bits: int | None = None
    """Multiply in integers of this size."""

    @staticmethod
    def of(weight: Tensor, block_size: int = nf4.DEFAULT_BLOCK_SIZE) -> "Nf4Weight":
        """A matrix of [outputs, inputs], quantized as bitsandbytes does it."""
        if weight.ndim != 2 or block_size not in nf4.BLOCK_SIZES or weight.numel() % block_size:
            raise ValueError(f"{list(weight.shape)} is no matrix of NF4 blocks of {block_size}")
        scheme = nf4.Nf4(block_size, double=False)
        encoded = nf4.encode(Stored.of(weight.detach().float().cpu().numpy(), "weight"), scheme)
        codes, scales = map(torch.from_numpy, nf4.codes_and_scales(encoded, scheme))
        return Nf4Weight(codes.to(weight.device), scales.to(weight.device), weight.shape[1])

    @property
    def outputs(self) -> int:
        return 2 * len(self.codes) // self.inputs

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        levels, blocks = _level_pairs(self.codes.device), self.codes.view(len(self.scales), -1)
        if self.codes.is_cpu:
            values = self.scales.new_empty(*blocks.shape, 2)
            _decode(
                *arrays(blocks, self.scales, levels.view(torch.int64).ravel(), values.flatten(1))
            )
        else:
            values = levels[blocks.int()].mul_(self.scales[:, None, None])
        return values.view(-1, self.inputs).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self.decode(x.dtype))

    def backward(self, grad: Tensor) -> Tensor:
        return self._product(grad, self.decode(grad.dtype).T)

    def _product(self, left: Tensor, weight: Tensor) -> Tensor:
        if self.product_bits:
            return integers.product(left, integers.pack(weight, self.product_bits))
        return left @ weight.T


@functools.cache
def _level_pairs(device: torch.device) -> Tensor:
    """[256, 2]: the two levels that each byte stands for."""
    levels = torch.from_numpy(nf4.LEVELS)
    return torch.cartesian_prod(levels, levels).to(device)


@parallel_kernel
def _decode(blocks: Array, scales: Array, pairs: Array, values: Array) -> None:
    """`pairs` has each byte's two floats as one word, so that they take one load and one store."""
    words = values.view(pairs.dtype)
    for block in numba.prange(len(blocks)):
        for i in range(blocks.shape[1]):
            words[block, i] = pairs[blocks[block, i]]
        for i in range(values.shape[1]):
            values[block, i] *= scales[block]


def fake_quantize(
    x: Tensor, scale: Tensor | float, zero_point: Tensor | int, lowest: int, highest: int
) -> Tensor:
    """x as it would be after quantizing to the integers from `lowest` to `highest` and back.

    The gradient passes straight through the rounding, and is zero where x was clamped. `scale` and
    `zero_point` broadcast against x, and are constants.
    """
    if any(isinstance(each, Tensor) and each.requires_grad for each in (scale, zero_point)):
        raise ValueError("fake_quantize has no gradient for its scale or zero point: detach them")
    result: Tensor = _FakeQuantize.apply(x, scale, zero_point, lowest, highest)
    return result


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Any, zero: Any, lowest: int, highest: int) -> Any:
        codes = (x / scale).round_() + zero
        clamped = codes.clamp(lowest, highest)
        ctx.save_for_backward(codes == clamped)
        return (clamped - zero) * scale

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy * ctx.saved_tensors[0], None, None, None, None
