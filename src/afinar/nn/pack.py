"""The input of one pass through a network."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from afinar.kernels.devices import send


@dataclass(frozen=True)
class Pack:
    """Rows end to end with no padding. What they all begin with comes first, and only once."""

    tokens: Tensor
    positions: Tensor
    """Each token's place in its own row."""
    bounds: list[int]
    """The shared prefix is [0, bounds[0]), and the rest of row i is [bounds[i], bounds[i + 1])."""
    predictors: Tensor
    """Indices of the tokens whose next token is supervised, in order. None is in the prefix."""
    targets: Tensor
    """Those next tokens. For a classifier, each row's label."""

    def to(self, device: torch.device) -> "Pack":
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        moved: dict[str, Any] = {name: send(x, device) for name, x in tensors.items()}
        return replace(self, **moved)
