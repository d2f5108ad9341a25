"""A mixture's experts as frozen linear layers, each given only the tokens that chose it."""

from collections.abc import Callable, Mapping, Sequence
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
from afinar.kernels.tape import taped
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

    def mix(self, x: Tensor, run: Callable[[int, Tensor, Tensor], Tensor]) -> Tensor:
        """The sum of each token's results. `run` takes an expert's number, inputs and weights."""
        total, inputs = torch.zeros_like(x, dtype=torch.float32), _deal(x, self)
        for expert, (tokens, weights) in enumerate(self.each()):
            if len(tokens):
                total.index_add_(0, tokens, run(expert, inputs[expert], weights).float())
        return total.to(x.dtype)


class _Deal(torch.autograd.Function):
    """Each expert's rows of x. Their gradients are summed in place, and never joined first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routes: Routes) -> tuple[Tensor, ...]:
        ctx.tokens, ctx.shape = routes.tokens.split(routes.counts), x.shape
        return tuple(x.index_select(0, tokens) for tokens in ctx.tokens)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].new_zeros(ctx.shape, dtype=torch.float32)
        for tokens, gradient in zip(ctx.tokens, gradients, strict=True):
            total.index_add_(0, tokens, gradient.float())
        return total.to(gradients[0].dtype), None


_deal: Callable[[Tensor, Routes], Any] = taped(_Deal)

Product = Callable[[int, Tensor], Tensor]
"""One projection, from an expert's number and its inputs."""


def run_experts(module: Any, products: Mapping[str, Product], *given: Tensor) -> Tensor:
    """What the module gives for hidden states and a router's two results. `products` are by key."""
    (x, chosen, weights), (first, down) = given, products
    # Where nothing follows the last product, its narrower input can take the weights.
    is_linear = not (module.has_bias or _has_norm(module))

    def run(expert: int, rows: Tensor, own: Tensor) -> Tensor:
        hidden = finished(module, first, expert, products[first](expert, rows))
        if is_linear:
            return products[down](expert, hidden * own.to(hidden.dtype))
        return finished(module, down, expert, products[down](expert, hidden)) * own

    return Routes.of(chosen, weights, module.num_experts).mix(x, run)


def finished(module: Any, key: str, expert: int, y: Tensor) -> Tensor:
    """What a module does after one expert's product with the parameter `key`."""
    if module.has_bias:
        y = y + getattr(module, f"{key}_bias")[expert].to(y.dtype)
    if key != DOWN:
        return _activation(module)(y)
    if _has_norm(module):
        y = module._apply_post_expert_norm(y, torch.full_like(y[:, 0], expert, dtype=torch.long))
    return y


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _activation(module: Any) -> Callable[[Tensor], Tensor]:
    is_plain = module.has_gate and module._apply_gate.__name__ == "_default_apply_gate"
    if is_plain and isinstance(module.act_fn, SiLUActivation | torch.nn.SiLU):
        return swiglu
    own: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    return own


def swap_experts(
    root: Any, name: str, layer: dict[str, Stack], model: Checkpoint, compute: Compute, lora: Lora
) -> None:
    """The module keeps its biases and its activation, and loses its matrices."""
    module, held = root.get_submodule(name), {}
    for key, stack in layer.items():
        held[key] = [frozen(own, compute, stack.transposed) for own in matrices_of(model, stack)]
        delattr(module, key)
    updates = {key: lora.get(f"{name}.{key}") for key in layer}

    def forward(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        products = {key: _product(held[key], updates[key]) for key in layer}
        return run_experts(module, products, x.to(compute.activations), chosen, weights).to(x.dtype)

    module.forward = forward


def _product(weights: Sequence[Frozen], update: Update | None) -> Product:
    """For one pass. Indexing the factors would give each expert a gradient of the stack's size."""
    if update is None:
        return lambda expert, x: linear(x, weights[expert])
    factors = list(zip(update.lora_A.unbind(), update.lora_B.unbind(), strict=True))
    return lambda i, x: lora_linear(x, weights[i], [factors[i]], scale=update.scale)


def active_experts(config: Any) -> int:
    """How many a token goes through in each layer. 0 if the model has none."""
    found = (config.to_dict().get(key) for key in ("num_experts_per_tok", "top_k_experts", "moe_k"))
    return next((count for count in found if isinstance(count, int)), 0)


def saved_for_a_token(config: Any) -> int:
    """How many values a layer's experts keep for the backward pass."""
    inner = (settings := config.to_dict()).get("moe_intermediate_size")
    inner = inner or settings.get("intermediate_size")
    width = 2 * config.hidden_size + 4 * (inner if isinstance(inner, int) else 0)
    return int(active_experts(config) * width)
