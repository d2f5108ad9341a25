"""A transformers model that has the weights of only one decoder layer in memory."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers.pytorch_utils import Conv1D

from afinar.checkpoint import Checkpoint
from afinar.checkpoint import Tensor as Stored
from afinar.checkpoint.experts import Stack
from afinar.codecs.stacks import matrices_of
from afinar.kernels.frozen import Frozen
from afinar.nn.attention_interface import install_for_one_row
from afinar.nn.experts import expert_layers
from afinar.nn.loading import (
    converted_names,
    load_converted,
    load_module,
    skeleton_of,
    stored_names,
    to_torch,
)
from afinar.nn.precision import Compute
from afinar.nn.swapped_pointwise import swap_pointwise

_LINEAR = (torch.nn.Linear, Conv1D)
_PLAIN = [kind.forward for kind in _LINEAR]


class Matrix(NamedTuple):
    """One of an expert's weights."""

    name: str
    """In the checkpoint."""
    expert: int | None
    """Its place in that tensor, if that is a stack."""
    read: Callable[[], Tensor]


class Layered:
    """Activations are float32, and only the linear layers' products take `compute`'s arithmetic."""

    def __init__(self, model: Checkpoint, compute: Compute) -> None:
        self._model, self.compute = model, compute
        self._substitutes: Mapping[str, Stored] = {}
        skeleton = skeleton_of(model)
        stored = stored_names(model, skeleton)
        late = [*stages_of(skeleton), skeleton.get_output_embeddings()]
        staged = {id(weight) for stage in late for weight in stage.parameters()}
        places = skeleton.named_parameters(remove_duplicate=False)
        hollow = {name for name, weight in places if id(weight) in staged}
        model.prepare()
        self.module = load_module(model, hollow=hollow)
        install_for_one_row(self.module)
        self.stages = stages_of(self.module)
        """The embedding and then each decoder layer, whose weights `load` reads."""
        self.head = self.module.get_output_embeddings()

        self.experts: dict[Any, dict[str, Stack]] = {
            self.module.get_submodule(name): layer
            for name, layer in expert_layers(model, skeleton).items()
        }
        """Each module of experts, with its stacks. `load` leaves those to be read one by one."""
        for owner, layer in self.experts.items():
            for key in layer:
                delattr(owner, key)
        self._sources = _sources(self.module, stored)
        self._converted: dict[Module, list[str]] = defaultdict(list)
        """The tensors that transformers fuses or splits for each module."""
        for source, name in converted_names(model, skeleton).items():
            path, _, key = name.rpartition(".")
            if name in hollow and hasattr(owner := self.module.get_submodule(path), key):
                self._converted[owner].append(source)
        self.linears: dict[Any, str] = {
            owner: name
            for (owner, key), name in self._sources.items()
            if key == "weight" and isinstance(owner, _LINEAR)
        }
        """Each linear layer, with its weight's name in the checkpoint."""
        for linear in self.linears:
            if type(linear).forward in _PLAIN:
                linear.forward = partial(self._multiply, linear)
        self._frozen: dict[Module, Frozen] = {}
        self._loaded: Module | None = None
        self._hollows: dict[tuple[Module, str], Parameter] = {}
        self.module._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(compute.device))

    def weight_name(self, owner: Module) -> str:
        return self._sources[owner, "weight"]

    def read(self, name: str) -> Tensor:
        return self._on_device(self._substitutes.get(name, self._model[name]))

    def substitute(self, tensors: Mapping[str, Stored]) -> None:
        """From the next `load` on, these take the place of the model's own."""
        self._substitutes, self._loaded = tensors, None

    def matrices(self, stack: Stack) -> list[list[Matrix]]:
        """Each expert's, with its gate first where that is stored apart."""
        return [
            [
                Matrix(
                    stack.names_of(expert)[part] if stack.is_apart else stack.names[0],
                    None if stack.is_apart else expert,
                    partial(self._on_device, matrix),
                )
                for part, matrix in enumerate(own)
            ]
            for expert, own in enumerate(matrices_of(self._model, stack))
        ]

    def _on_device(self, tensor: Stored) -> Tensor:
        return to_torch(tensor, torch.float32).to(self.compute.device)

    def load(self, stage: Module) -> None:
        """Read this stage's weights in place of the last one's."""
        if stage is self._loaded:
            return
        self._loaded, self._frozen = stage, {}
        for (owner, key), hollow in self._hollows.items():
            setattr(owner, key, hollow)
        self._hollows = {
            (owner, key): weight
            for owner in stage.modules()
            for key, weight in owner.named_parameters(recurse=False)
            if weight.is_meta
        }
        if parts := [name for owner in stage.modules() for name in self._converted.get(owner, ())]:
            load_converted(self.module, self._model, parts)
        for owner, key in self._hollows:
            source = self._sources.get((owner, key))
            weight = self.read(source) if source else getattr(owner, key).to(self.compute.device)
            setattr(owner, key, Parameter(weight, False))
        swap_pointwise(stage, self.compute)

    def use(self, linear: Module, weight: Tensor) -> None:
        """Have a linear layer multiply by a weight of [outputs, inputs], until the next call."""
        if type(linear).forward in _PLAIN:
            self._frozen = {linear: self.compute.freeze(weight)}
        else:
            linear.weight = Parameter(weight, False)

    def freeze(self, stage: Module) -> None:
        """Load a stage to be run with no gradients, in `compute`'s arithmetic."""
        self.load(stage)
        linears: list[Any] = [each for each in stage.modules() if each in self.linears]
        self._frozen = {
            each: self.compute.freeze(each.weight.T if isinstance(each, Conv1D) else each.weight)
            for each in linears
        }

    def _multiply(self, linear: Any, x: Tensor) -> Tensor:
        bias: Tensor | None = linear.bias
        if not (frozen := self._frozen.get(linear)):
            return cast(Tensor, type(linear).forward(linear, x))
        y: Tensor = frozen.forward(x.flatten(0, -2).to(self.compute.activations))
        y = y.float().contiguous()
        return (y if bias is None else y + bias).view(*x.shape[:-1], -1)

    def run(self, tokens: Tensor) -> Tensor:
        """A window's logits."""
        self.load(self.stages[0])  # Llama 4 first moves the tokens to where the embedding is
        logits: Tensor = self.module(tokens[None].to(self.compute.device), use_cache=False).logits
        return logits[0]


class Uses(NamedTuple):
    """The checkpoint's names of the language model's weights."""

    linears: frozenset[str]
    """With the experts."""
    transposed: frozenset[str]
    """Those of the linear layers that are [inputs, outputs]."""
    tables: frozenset[str]


def weights_by_use(model: Checkpoint) -> Uses:
    skeleton = skeleton_of(model)
    sources = _sources(skeleton, stored_names(model, skeleton))
    owners = {*skeleton.get_decoder().modules(), skeleton.get_output_embeddings()}
    weights = {owner: sources[owner, "weight"] for owner in owners if (owner, "weight") in sources}

    def of(kind: Any) -> frozenset[str]:
        return frozenset(name for owner, name in weights.items() if isinstance(owner, kind))

    layers = expert_layers(model, skeleton).items()
    stacks = [
        s for n, layer in layers if skeleton.get_submodule(n) in owners for s in layer.values()
    ]
    return Uses(
        of(_LINEAR).union(*(stack.names for stack in stacks)),
        of(Conv1D).union(*(stack.names for stack in stacks if stack.transposed)),
        of(torch.nn.Embedding),
    )


def _sources(module: Module, stored: Mapping[str, str]) -> dict[tuple[Module, str], str]:
    """The checkpoint's name for each parameter of each module, through any tie.

    A tied pair that is stored twice, as in Qwen3, keeps both of its names.
    """
    weights = module.named_parameters(remove_duplicate=False)
    names = {id(weight): stored[name] for name, weight in weights if name in stored}
    return {
        (owner, key): stored.get(f"{path}.{key}", names[id(weight)])
        for path, owner in module.named_modules()
        for key, weight in owner.named_parameters(recurse=False)
        if id(weight) in names
    }


def stages_of(module: Any) -> list[Module]:
    stacks = [each for each in module.get_decoder().modules() if type(each) is torch.nn.ModuleList]
    layers = max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=())
    return [module.get_input_embeddings(), *layers]
