"""A quantized matrix whose codes and scales can follow a gradient.

Behind each code is a real number, its place among the levels, and the code is the nearest to it.
Gradients pass straight through that rounding. So a code changes only when many steps agree, as in
SignRound (Cheng et al., 2023). Each block's values also have a gain, which ends in its scale.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from afinar import checkpoint
from afinar.calibration.journal import Parts
from afinar.codecs.codebook_search import nearest_codes
from afinar.codecs.ggml import BlockType
from afinar.codecs.integer_grid import Grid
from afinar.codecs.levels import block_length, can_rescale, levels_in, rescaled
from afinar.nn.loading import to_torch

_PLACE_RATE, _GAIN_RATE = 0.02, 0.06
"""For Adam. A gain moves the outer levels furthest, so its rate is divided by their number."""

_LEAN = 0.5
"""A place starts this share of the way from its level to the original weight."""

_CODEBOOK_STRIDE = 8
"""A codebook's search costs more than a step, so its codes are found once in so many."""


class _Table:
    """Finds the nearest of a type's levels. They are integers, so the answer changes only at
    multiples of a half, and can be looked up."""

    def __init__(self, levels: checkpoint.Array, device: torch.device) -> None:
        self.spacing, self._reach = float(np.diff(np.unique(levels)).min()), np.abs(levels).max()
        middles = np.arange(-self._reach, self._reach, 0.5) + 0.25
        codes = np.abs(middles[:, None] - levels).argmin(1)
        self._codes = torch.tensor(codes, dtype=torch.uint8, device=device)
        self._places = torch.tensor(levels[codes] / self.spacing, device=device)

    def codes(self, places: Tensor) -> Tensor:
        return self._look_up(self._codes, places)

    def nearest(self, places: Tensor) -> Tensor:
        return self._look_up(self._places, places)

    def _look_up(self, answers: Tensor, places: Tensor) -> Tensor:
        cells = (places * (2 * self.spacing)).add_(2 * self._reach).clamp_(0, len(answers) - 1)
        return answers.index_select(0, cells.int().ravel()).view_as(places)


class LearntMatrix:
    """Tensors are [rows, runs, values in a run]. `places` count in the levels' least spacing."""

    def __init__(self, stored: checkpoint.Tensor, codec: BlockType | Grid, exact: Tensor) -> None:
        levels, device = levels_in(stored, codec), exact.device
        self._codec, self._levels = codec, levels
        self._table = None if levels.table is None else _Table(levels.table, device)
        self._spacing = self._table.spacing if self._table else 1.0
        self._scales, self._offsets = (
            torch.tensor(terms, device=device)[:, :, None]
            for terms in (levels.scales * self._spacing, levels.offsets)
        )

        def place_of(values: Tensor) -> Tensor:
            runs = values.contiguous().view(*self._scales.shape[:2], -1)
            return ((runs - self._offsets) / self._scales).nan_to_num_(0, 0, 0)

        at = place_of(to_torch(stored, torch.float32).to(device))
        self._is_free = exact.contiguous().view(at.shape) != 0  # a pruned weight stays where it is
        self.places = at + (_LEAN * (place_of(exact) - at)).clamp_(-0.45, 0.45) * self._is_free
        blocks = self._is_free.view(-1, block_length(codec, stored.shape))
        self._can_gain = blocks.all(1, keepdim=True) & can_rescale(codec)
        self.log_gains = torch.zeros(len(blocks), 1, device=device)
        self._rounded, self._steps = self._nearest(), 0
        self.values = self._values()

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": [self.places], "lr": _PLACE_RATE},
            {"params": [self.log_gains], "lr": _GAIN_RATE / (self._levels.top + 1)},
        ]

    def take_gradient(self, gradient: Tensor) -> None:
        """From that of `values`. Adam ignores a constant factor, such as the gain."""
        gradient = gradient.reshape(self.values.shape)
        by_block = (gradient * self.values).reshape(len(self.log_gains), -1)
        self.log_gains.grad = by_block.sum(1, keepdim=True) * self._can_gain
        self.places.grad = (gradient * self._scales).mul_(self._is_free).contiguous()

    def update(self) -> None:
        """Make `values` follow a step."""
        self._steps += 1
        if not (self._levels.codebook and self._steps % _CODEBOOK_STRIDE):
            self._rounded = self._nearest()
        self.values = self._values()

    def parts(self) -> Parts:
        """The encoding of `values`."""
        codes = self._table.codes(self._rounded) if self._table else self._rounded.to(torch.uint8)
        parts = self._levels.parts(codes.cpu().numpy())
        return rescaled(parts, self._codec, self.log_gains.exp().cpu().numpy().ravel())

    def _nearest(self) -> Tensor:
        if not self._table:
            return self.places.round().clamp_(0, self._levels.top)
        if not (book := self._levels.codebook):
            return self._table.nearest(self.places)
        runs = (self.places * self._spacing).flatten(0, 1).cpu().numpy()
        weights, scales = (np.ones(size, np.float32) for size in runs.shape[::-1])
        found = book.levels()[nearest_codes(book, runs, weights, scales)] / self._spacing
        return torch.from_numpy(found).to(self.places.device).reshape(self.places.shape)

    def _values(self) -> Tensor:
        values = torch.addcmul(self._offsets, self._rounded, self._scales)
        values.view(len(self.log_gains), -1).mul_(self.log_gains.exp())
        return values
