"""The trainable part of LoRA and DoRA. It is independent of how the frozen weight is stored."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers.pytorch_utils import Conv1D

from afinar.checkpoint.experts import DOWN, GATE_UP, UP


class Update(torch.nn.Module):
    """What an adapter does to one projection:  y = gain · (x·Wᵀ + scale · dropout(x)·Aᵀ·Bᵀ).

    The gain is 1 but for DoRA (Liu et al., 2024), where it is magnitude / ‖W + scale·B·A‖ for each
    output. As in the paper, no gradient flows through that length.
    """

    squared_lengths: Tensor

    def __init__(self, a: Tensor, b: Tensor, scale: float = 1.0, dropout: float = 0.0) -> None:
        """`a` is [rank, inputs] and `b` [outputs, rank], in float32. Experts' come in stacks."""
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


Shape = tuple[int, ...]
Lora = dict[str, Update]
"""By the name of the linear layer that each changes, or of the router's or experts' parameter."""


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
    used, shapes = _text_modules(skeleton), linear_shapes(skeleton)
    return {name: shapes[name] for name in shapes if skeleton.get_submodule(name) in used}


def mixture_shapes(skeleton: Any) -> dict[str, Shape]:
    """A mixture's parameters that are in no linear layer, as PEFT sees them: (experts, outputs,
    inputs) for a stack, and (experts, inputs) for a router."""
    used, linears, shapes = _text_modules(skeleton), linear_shapes(skeleton), {}
    for name, weight in skeleton.named_parameters():
        owner, _, key = name.rpartition(".")
        if owner in linears or (module := skeleton.get_submodule(owner)) not in used:
            continue
        if owner.endswith(".experts") and key in (GATE_UP, UP, DOWN) and weight.ndim == 3:
            is_across = getattr(module, "is_transposed", False)
            shapes[name] = tuple((weight.mT if is_across else weight).shape)
        elif name.endswith((".gate.weight", ".router.weight")) and weight.ndim == 2:
            shapes[name] = tuple(weight.shape)
    return shapes if any(len(shape) == 3 for shape in shapes.values()) else {}


def _text_modules(skeleton: Any) -> set[torch.nn.Module]:
    is_multimodal = hasattr(skeleton.config, "text_config")
    return set((skeleton.get_decoder() if is_multimodal else skeleton).modules())


def is_transposed(skeleton: Any, name: str) -> bool:
    """Whether a linear layer stores its weight as [inputs, outputs], as GPT-2's do."""
    return isinstance(skeleton.get_submodule(name), Conv1D)


def new_lora(
    shapes: Mapping[str, Shape], rank: int, scale: float, seed: int, dropout: float = 0.0
) -> Lora:
    """As in PEFT, A is uniform and B is zero. Experts' fused gate and up have twice the rank."""
    generator, lora = torch.Generator().manual_seed(seed), {}
    for name, (*experts, outputs, inputs) in shapes.items():
        own, bound = 2 * rank if experts and name.endswith(GATE_UP) else rank, inputs**-0.5
        a = torch.empty(*experts, own, inputs).uniform_(-bound, bound, generator=generator)
        lora[name] = Update(a, torch.zeros(*experts, outputs, own), scale, dropout)
    return lora
