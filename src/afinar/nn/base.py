"""What every way of running a model has in common."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from afinar.autograd.loss import Scores
from afinar.nn.lora import Lora
from afinar.nn.pack import Pack
from afinar.nn.precision import Compute


class Network(torch.nn.Module):
    """Scores packed rows. The weights to train are its parameters that require a gradient."""

    def __init__(self, config: Any, compute: Compute, lora: Lora) -> None:
        super().__init__()
        self.config, self.compute = config, compute
        # Layers only refer to these, so their names are the same however the model is run.
        self.lora = torch.nn.ModuleList(lora.values()).to(compute.device)
        self.recompute = False
        """Keep only each layer's input, and run the layer again in the backward pass."""

    def forward(self, pack: Pack) -> Scores:
        raise NotImplementedError

    def logits(self, pack: Pack) -> Iterator[Tensor]:
        """float32 [targets, vocabulary or labels], in order, some targets at a time."""
        raise NotImplementedError

    def pass_bytes(self, tokens: int, recompute: bool) -> int:
        """About how much memory the activations of a training pass take."""
        raise NotImplementedError
