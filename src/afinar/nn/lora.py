"""The trainable part of LoRA and DoRA. It is independent of how the frozen weight is stored."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers.pytorch_utils import Conv1D

from afinar.errors import refuse_any, suggestion


class Update(torch.nn.Module):
    """What an adapter does to one projection:  y = gain · (x·Wᵀ + scale · dropout(x)·Aᵀ·Bᵀ).

    The gain is 1 but for DoRA (Liu et al., 2024), where it is magnitude / ‖W + scale·B·A‖ for each
    output. As in the paper, no gradient flows through that length.
    """

    squared_lengths: Tensor

    def __init__(self, a: Tensor, b: Tensor, scale: float = 1.0, dropout: float = 0.0) -> None:
        """`a` is [rank, inputs] and `b` is [outputs, rank], both float32."""
        super().__init__()
        self.lora_A, self.lora_B = Parameter(a), Parameter(b)
        self.scale, self.dropout = scale, dropout
        self.magnitude: Parameter | None = None

    def decompose(self, weight: Tensor, magnitude: Tensor | None = None) -> None:
        """Make this DoRA, on a weight of [outputs, inputs]. A new magnitude changes nothing yet."""
        self.register_buffer("squared_lengths", weight.float().square().sum(1), persistent=False)
        self.magnitude = Parameter(self.squared_lengths.sqrt() if magnitude is None else magnitude)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.nn.functional.dropout(x, self.dropout, self.training)
        return (x @ self.lora_A.T.to(x.dtype) * self.scale) @ self.lora_B.T.to(x.dtype)

    def gain(self, frozen: Callable[[Tensor], Tensor]) -> Tensor:
        """DoRA's gain, given x ↦ x·Wᵀ. No matrix of W's size is formed."""
        assert self.magnitude is not None
        with torch.no_grad():
            a, b = self.lora_A, self.lora_B * self.scale
            squares = self.squared_lengths + (b * (2 * frozen(a).T + b @ (a @ a.T))).sum(1)
        return self.magnitude * squares.clamp_min(1e-30).rsqrt()


Lora = dict[str, Update]
"""By the name of the module that each changes."""


def linear_shapes(skeleton: Any) -> dict[str, tuple[int, int]]:
    """(outputs, inputs) of each linear layer in the model's body, which leaves out its heads.

    Some modules only derive from a linear layer: a router returns its choices, and a grouped
    layer gives each block of its rows an input of its own.
    """
    body, head = set(skeleton.base_model.modules()), skeleton.get_output_embeddings()
    return {
        name: (module.nf, module.nx)
        if isinstance(module, Conv1D)
        else (module.out_features, module.in_features)
        for name, module in skeleton.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module in body and module is not head
        if not type(module).__name__.endswith(("Router", "GroupedLinear"))
    }


def text_shapes(skeleton: Any) -> dict[str, tuple[int, int]]:
    """Those of the `linear_shapes` that text goes through. A vision tower would learn nothing."""
    is_multimodal = hasattr(skeleton.config, "text_config")
    used = set((skeleton.get_decoder() if is_multimodal else skeleton).modules())
    shapes = linear_shapes(skeleton)
    return {name: shapes[name] for name in shapes if skeleton.get_submodule(name) in used}


def is_transposed(skeleton: Any, name: str) -> bool:
    """Whether a linear layer stores its weight as [inputs, outputs], as GPT-2's do."""
    return isinstance(skeleton.get_submodule(name), Conv1D)


def matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names whose last parts match a pattern, in which `*` stands for any text."""
    found: set[str] = set()
    problems, endings = [], dict.fromkeys(name.rpartition(".")[2] for name in names)
    for pattern in patterns:
        ending = re.compile(r"(.*\.)?" + ".*".join(map(re.escape, pattern.split("*"))))
        matches = set(filter(ending.fullmatch, names))
        if not matches:
            problems.append(f"'{pattern}'.{suggestion(pattern, endings)}")
        found |= matches
    refuse_any(
        problems,
        "These targets match no linear layer in the model's body",
        f"Its layers' names end in: {', '.join(endings)}.",
    )
    return [name for name in names if name in found]


def new_lora(
    shapes: dict[str, tuple[int, int]], rank: int, scale: float, seed: int, dropout: float = 0.0
) -> Lora:
    """As in PEFT, A is uniform and B is zero."""
    generator, lora = torch.Generator().manual_seed(seed), {}
    for name, (outputs, inputs) in shapes.items():
        a = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        lora[name] = Update(a, torch.zeros(outputs, rank), scale, dropout)
    return lora
