"""What a linear layer's inputs tell about the cost of changing its weights.

Changing a row by δ changes its output by δ·x, whose mean square is δ·H·δ for H = mean(x·xᵀ).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from afinar.calibration import products
from afinar.errors import InputError
from afinar.nn.precision import Compute

DAMPING = 0.01
"""The share of its mean diagonal that is added to a Hessian's diagonal."""

STRIDE = 2
"""The unchanged model runs on one window in this many, since a drift needs less data."""

_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Inputs:
    """The inputs to the linear layers that share them. Each statistic is made when first used."""

    windows: Sequence[Tensor]
    """float32 [..., inputs] for each window."""
    originals: Sequence[Tensor]
    """What `windows[::STRIDE]` are in the unchanged model, if that runs too."""
    compute: Compute
    label: str
    own_tokens: int | None = None
    """For an expert, how many tokens chose it. Any others in `windows` are borrowed."""

    @property
    def tokens(self) -> int:
        everything = sum(x.numel() // x.shape[-1] for x in self.windows)
        return everything if self.own_tokens is None else self.own_tokens

    @cached_property
    def squares(self) -> Tensor:
        """The mean square of each input, which is the Hessian's diagonal."""
        sums = [x.flatten(0, -2).square().sum(0) for x in self.windows]
        return self._mean(torch.stack(sums).sum(0), self.windows)

    @cached_property
    def hessian(self) -> Tensor:
        """[inputs, inputs]"""
        return self._mean(products.gram(_batches(self.windows), self.compute), self.windows)

    @cached_property
    def drift(self) -> Tensor:
        """mean((original − x)·xᵀ): how what the inputs have lost follows from what they are."""
        pairs = zip(_batches(self.originals), _batches(self.windows[::STRIDE]), strict=True)
        total = products.cross(((original.sub_(x), x) for original, x in pairs), self.compute)
        return self._mean(total, self.originals)

    def _mean(self, total: Tensor, windows: Sequence[Tensor]) -> Tensor:
        if not total.sum().isfinite():
            raise InputError(f"The inputs to {self.label} overflow on the calibration data.")
        return total.div_(sum(x.numel() // x.shape[-1] for x in windows))


def _batches(windows: Sequence[Tensor]) -> Iterator[Tensor]:
    """New [tokens, inputs] of several windows each, since a product wants a long sum."""
    waiting: list[Tensor] = []
    for index, x in enumerate(windows, 1):
        waiting.append(x.flatten(0, -2))
        if index == len(windows) or sum(map(len, waiting)) >= _BATCH_TOKENS:
            yield torch.cat(waiting)
            waiting = []


def factor(hessian: Tensor, damping: float = DAMPING) -> Tensor:
    """The upper triangular R for which R·Rᵀ is the damped Hessian.

    Damping makes it positive definite despite inputs that are dead or alike, or too few tokens,
    and is raised for as long as rounding defeats that. A dead input's column then stands alone.
    """
    level = float(hessian.diagonal().mean()) or 1.0
    while True:
        backwards = hessian.flip(0, 1)
        backwards.diagonal().add_(damping * level)
        lower, failed = torch.linalg.cholesky_ex(backwards)
        if not failed:
            upper: Tensor = lower.flip(0, 1)
            return upper
        damping *= 10


def inverse_factor(hessian: Tensor, damping: float = DAMPING) -> Tensor:
    """The upper triangular U for which Uᵀ·U is the damped Hessian's inverse."""
    identity = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
    upper: Tensor = torch.linalg.solve_triangular(factor(hessian, damping), identity, upper=True)
    return upper
