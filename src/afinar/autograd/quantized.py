"""A frozen weight that stays in four bits, and quantization that a gradient passes through."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from afinar.checkpoint import Tensor as Stored
from afinar.codecs import nf4
from afinar.kernels.backends import backend_for
from afinar.kernels.cpu import integers


@dataclass(frozen=True)
class Nf4Weight:
    """A `Frozen` matrix in NF4 (Dettmers et al., "QLoRA", 2023): W = level[code] · block's scale.

    Each multiplication decodes it anew, so the tape holds nothing of it.
    """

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
        values = backend_for(self.scales).decode_nf4(blocks, self.scales, levels, dtype)
        return values.view(-1, self.inputs)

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


def fake_quantize(
    x: Tensor, scale: Tensor | float, zero_point: Tensor | int, lowest: int, highest: int
) -> Tensor:
    """(clamp(round(x / scale) + zero_point, lowest, highest) − zero_point) · scale.

    The gradient passes straight through the rounding (Bengio et al., 2013), and is zero where x was
    clamped. `scale` and `zero_point` broadcast against x, and are constants.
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
