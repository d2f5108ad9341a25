"""The tokens that a model is calibrated on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from afinar.nn.precision import Compute

_LENGTH = 512


@dataclass(frozen=True)
class Calibration:
    """What a model is run on, and how."""

    windows: Sequence[torch.Tensor]
    """The token ids of each."""
    compute: Compute
    length: int = _LENGTH
    """The most tokens that a window may have."""
    warnings: Sequence[str] = ()

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows))
