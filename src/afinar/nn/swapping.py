"""Loading a transformers module with our operations in the place of its own."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from afinar.checkpoint import Checkpoint
from afinar.checkpoint import Tensor as Stored
from afinar.checkpoint.experts import DOWN, Stack
from afinar.checkpoint.layers import is_table_or_head
from afinar.codecs.stacks import matrices_of
from afinar.kernels.frozen import Dense
from afinar.nn.experts import expert_layers, swap_experts
from afinar.nn.linear import SwappedLinear, adapt_parameter, with_update
from afinar.nn.loading import load_module, skeleton_of, stored_names, to_torch
from afinar.nn.lora import Lora, is_transposed, text_shapes
from afinar.nn.precision import Compute
from afinar.nn.swapped_pointwise import swap_pointwise
from afinar.nn.weights import frozen, packed_scheme


def swapped_module(model: Checkpoint, compute: Compute, lora: Lora, whole: Collection[str]) -> Any:
    """The parameters named in `whole` are trained, and what is not swapped is then float32."""
    skeleton = skeleton_of(model)
    weights = _swappable(model, skeleton, whole)
    dtype = torch.float32 if whole else compute.activations
    experts = _swappable_experts(model, skeleton, compute, whole)
    stacks = [f"{name}.{key}" for name, layer in experts.items() for key in layer]
    module = load_module(model, dtype, hollow=[*(f"{name}.weight" for name in weights), *stacks])
    for name, weight in weights.items():
        old, transposed = module.get_submodule(name), is_transposed(skeleton, name)
        read = partial(_read, weight, old.weight.dtype, compute.device)
        # A router's small errors would change its choices. transformers keeps some in float32.
        is_exact = is_table_or_head(f"{name}.weight") or old.weight.dtype != dtype
        if is_exact and not packed_scheme(weight, transposed):
            held: Any = Dense(read().T if transposed else read())
        else:
            held = frozen([weight], compute, transposed)
        module.set_submodule(name, SwappedLinear(old, held, lora.get(name), read))
    for name, layer in experts.items():
        swap_experts(module, name, layer, model, compute, lora)
    swapped = {*weights, *stacks}
    _finish(module, {name: lora[name] for name in lora if name not in swapped}, whole)
    swap_pointwise(module, compute)
    if compute.integer_bits:
        _swap_trained_products(module, text_shapes(skeleton), compute)
    return module.to(compute.device)


def hollow_module(
    model: Checkpoint, compute: Compute, lora: Lora, whole: Collection[str]
) -> tuple[Any, dict[str, Stored]]:
    """For sharding, which splits parameters, so no layer is swapped.

    Also gives the values of the parameters that are left on the meta device.
    """
    skeleton = skeleton_of(model)
    stored = stored_names(model, skeleton)
    unread = {
        name: model[stored[name]] for name, _ in skeleton.named_parameters() if name in stored
    }
    module = load_module(model, torch.float32 if whole else compute.activations, hollow=unread)
    _finish(module, lora, whole)
    return module, unread


def _swappable(model: Checkpoint, skeleton: Any, whole: Collection[str]) -> dict[str, Stored]:
    """The stored weight of each plain linear layer that is frozen, and tied to nothing."""
    stored = stored_names(model, skeleton)
    uses = Counter(weight for _, weight in skeleton.named_parameters(remove_duplicate=False))
    layers = {name: skeleton.get_submodule(name) for name in text_shapes(skeleton)}
    return {
        name: model[stored[weight]]
        for name, layer in layers.items()
        if (weight := f"{name}.weight") in stored and weight not in whole
        if uses[layer.weight] == 1
        if type(layer) in (torch.nn.Linear, Conv1D)
        or packed_scheme(model[stored[weight]], is_transposed(skeleton, name))
    }


def _swappable_experts(
    model: Checkpoint, skeleton: Any, compute: Compute, whole: Collection[str]
) -> dict[str, dict[str, Stack]]:
    """On a GPU, transformers' grouped products are kept for all but experts in NF4."""
    return {
        name: layer
        for name, layer in expert_layers(model, skeleton).items()
        if f"{name}.{DOWN}" not in whole
        if compute.device.type == "cpu"
        or packed_scheme(matrices_of(model, layer[DOWN])[0][0], layer[DOWN].transposed)
    }


def _swap_trained_products(module: Any, names: Collection[str], compute: Compute) -> None:
    """Only a layer's `forward` changes. Routers stay exact, as they do when they are frozen."""

    def forward(layer: Any, x: Tensor) -> Tensor:
        y = compute.linear(x, layer.weight.T if type(layer) is Conv1D else layer.weight)
        return y if layer.bias is None else y + layer.bias

    for name in names:
        layer = module.get_submodule(name)
        is_plain = type(layer) in (torch.nn.Linear, Conv1D)
        if is_plain and layer.weight.requires_grad and not is_table_or_head(f"{name}.weight"):
            layer.forward = partial(forward, layer)


def _finish(module: Any, hooked: Lora, whole: Collection[str]) -> None:
    layers = dict(module.named_modules())
    for name, update in hooked.items():
        if name in layers:
            layers[name].register_forward_hook(partial(with_update, update))
        else:
            owner, _, key = name.rpartition(".")
            adapt_parameter(layers[owner], key, update)
    for name in whole:
        module.get_parameter(name).requires_grad_()


def _read(weight: Stored, dtype: torch.dtype, device: torch.device) -> Tensor:
    return to_torch(weight, dtype).to(device)
