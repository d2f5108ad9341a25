"""A mixture's experts as frozen linear layers, each given only the tokens that chose it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.activations import SiLUActivation

from afinar.autograd.lora import linear, lora_linear
from afinar.autograd.pointwise import swiglu
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.experts import DOWN, Stack, is_router, stacks_of
from afinar.codecs.stacks import matrices_of
from afinar.kernels.frozen import Frozen
from afinar.nn.loading import converted_names, stored_names
from afinar.nn.lora import Lora, Update
from afinar.nn.precision import Compute
from afinar.nn.weights import frozen


def expert_layers(model: Checkpoint, skeleton: Any) -> dict[str, dict[str, Stack]]:
    """By module and parameter, the stacks of the experts that we can run: those that follow
    transformers' interface for experts, and that its loader does no more than put together."""
    if not (stacks := stacks_of(model)):
        return {}
    places = {stored: name for name, stored in stored_names(model, skeleton).items()}
    places |= converted_names(model, skeleton)
    layers: dict[str, dict[str, Stack]] = {}
    for stack in stacks.values():
        owner, _, key = places.get(stack.names[0], "").rpartition(".")
        if owner and hasattr(module := skeleton.get_submodule(owner), "has_gate"):
            weight = getattr(module, key)
            if (weight.mT if module.is_transposed else weight).shape == stack.shape:
                layers.setdefault(owner, {})[key] = stack
    return {
        owner: layer
        for owner, layer in layers.items()
        if [stack.count for stack in layer.values()]
        == 2 * [skeleton.get_submodule(owner).num_experts]
    }


def held_in_nf4(linears: Sequence[str], model: Checkpoint, skeleton: Any) -> list[str]:
    """QLoRA's tensors, from the linear layers' weights: with experts, and without routers."""
    stacks = [
        stack for layer in expert_layers(model, skeleton).values() for stack in layer.values()
    ]
    kept = [name for name in linears if not (stacks and is_router(name))]
    return [*kept, *(name for stack in stacks for name in stack.names)]


class Routes(NamedTuple):
    """Each pair of a token and an expert that it chose, in the experts' order."""

    tokens: Tensor
    weights: Tensor
    """[pairs, 1], from the router."""
    counts: list[int]
    """For each expert."""

    @staticmethod
    def of(chosen: Tensor, weights: Tensor, experts: int) -> "Routes":
        """From a router's two results, which are [tokens, choices]."""
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=experts).tolist()
        return Routes(order // chosen.shape[1], weights.flatten()[order, None], counts)

    def each(self) -> list[tuple[Tensor, Tensor]]:
        """Each expert's tokens, and their weights."""
        return list(
            zip(self.tokens.split(self.counts), self.weights.split(self.counts), strict=True)
        )

    def mix(self, x: Tensor, run: Callable[[int, Tensor], Tensor]) -> Tensor:
        """The weighted sum of each token's results. `run` takes an expert's number and inputs."""
        total = torch.zeros_like(x, dtype=torch.float32)
        inputs = x.index_select(0, self.tokens).split(self.counts)
        for expert, (tokens, weights) in enumerate(self.each()):
            if len(tokens):
                total.index_add_(0, tokens, (run(expert, inputs[expert]) * weights).float())
        return total.to(x.dtype)


def finished(module: Any, key: str, expert: int, y: Tensor) -> Tensor:
    """What a module does after one expert's product with the parameter `key`."""
    if module.has_bias:
        y = y + getattr(module, f"{key}_bias")[expert].to(y.dtype)
    if key == DOWN and getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, torch.full_like(y[:, 0], expert, dtype=torch.long))
    elif key != DOWN:
        y = _activation(module)(y)
    return y


def _activation(module: Any) -> Callable[[Tensor], Tensor]:
    is_plain = module.has_gate and module._apply_gate.__name__ == "_default_apply_gate"
    if is_plain and isinstance(module.act_fn, SiLUActivation | torch.nn.SiLU):
        return swiglu
    own: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    return own


@dataclass(frozen=True)
class _Projection:
    key: str
    weights: Sequence[Frozen]
    update: Update | None

    def products(self) -> Callable[[int, Tensor], Tensor]:
        """For one forward pass: indexing the factors for each expert would give each a gradient
        of the whole stack's size."""
        if self.update is None:
            return lambda expert, x: linear(x, self.weights[expert])
        factors = list(zip(self.update.lora_A.unbind(), self.update.lora_B.unbind(), strict=True))
        scale = self.update.scale
        return lambda i, x: lora_linear(x, self.weights[i], [factors[i]], scale=scale)


def swap_experts(
    root: Any, name: str, layer: dict[str, Stack], model: Checkpoint, compute: Compute, lora: Lora
) -> None:
    """The module keeps its biases and its activation, and loses its matrices."""
    module, projections = root.get_submodule(name), []
    for key, stack in layer.items():
        held = [frozen(parts, compute, stack.transposed) for parts in matrices_of(model, stack)]
        projections.append(_Projection(key, held, lora.get(f"{name}.{key}")))
        delattr(module, key)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        steps = [(projection.key, projection.products()) for projection in projections]

        def run(expert: int, x: Tensor) -> Tensor:
            for key, product in steps:
                x = finished(module, key, expert, product(expert, x.to(compute.activations)))
            return x

        return Routes.of(top_k_index, top_k_weights, module.num_experts).mix(hidden_states, run)

    module.forward = forward


def saved_for_a_token(config: Any) -> int:
    """How many values a layer's experts keep for the backward pass. 0 if there are none."""
    settings = config.to_dict()
    active = settings.get("num_experts_per_tok") or settings.get("top_k_experts")
    inner = settings.get("moe_intermediate_size") or settings.get("intermediate_size")
    is_mixture = isinstance(active, int) and isinstance(inner, int)
    return int(active * (3 * config.hidden_size + 3 * inner)) if is_mixture else 0
