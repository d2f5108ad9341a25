"""The trainable factors of a LoRA adapter."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from afinar.adapters.folding import KEY_PREFIX
from afinar.checkpoint import Array

Pair = tuple[torch.Tensor, torch.Tensor]
"""A of [rank, inputs] and B of [outputs, rank], both float32."""


@dataclass(frozen=True)
class Lora:
    factors: dict[str, Pair]
    """By the name of the module that they change."""
    scale: float
    fan_in_fan_out: bool = False
    """Whether the modules store their weights as [inputs, outputs]."""

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [factor for pair in self.factors.values() for factor in pair]

    def arrays(self) -> dict[str, Array]:
        """The factors under PEFT's names."""
        return {
            f"{KEY_PREFIX}{module}.lora_{letter}.weight": factor.detach().numpy()
            for module, pair in self.factors.items()
            for letter, factor in zip("AB", pair, strict=True)
        }


NO_LORA = Lora({}, 0.0)


def new_lora(network: Any, rank: int, alpha: float, seed: int) -> Lora:
    """Factors for each linear layer but the head. As in PEFT, A is uniform and B is zero."""
    generator = torch.Generator().manual_seed(seed)
    factors, transposed = {}, False
    for name, module in network.named_modules():
        if isinstance(module, Conv1D):
            (inputs, outputs), transposed = module.weight.shape, True
        elif isinstance(module, torch.nn.Linear) and module is not network.get_output_embeddings():
            outputs, inputs = module.weight.shape
        else:
            continue
        a = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        factors[name] = (a.requires_grad_(), torch.zeros(outputs, rank, requires_grad=True))
    return Lora(factors, alpha / rank, transposed)
