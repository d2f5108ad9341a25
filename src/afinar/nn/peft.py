"""A trainable adapter, to and from PEFT's files."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from afinar.adapters import experts
from afinar.adapters.config import new_config, read_config
from afinar.adapters.folding import KEY_PREFIX, changes_of
from afinar.adapters.method import Method
from afinar.adapters.names import matched, places_in, text_alone
from afinar.adapters.token_rows import ROWS
from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.experts import GATE_UP
from afinar.checkpoint.names import embedding_name, head_name
from afinar.checkpoint.views import take_rows
from afinar.errors import InputError, refuse_any
from afinar.nn import targets
from afinar.nn.loading import has_text_class, to_torch
from afinar.nn.lora import (
    Lora,
    Shape,
    Update,
    is_transposed,
    linear_shapes,
    mixture_shapes,
    new_lora,
)

_KEYS = {
    "lora_A": "lora_A.weight",
    "lora_B": "lora_B.weight",
    "magnitude": "lora_magnitude_vector",
}


def stored_key(parameter: str, modules: Sequence[str]) -> str:
    """PEFT's name for a network's parameter. `modules` are what its updates change."""
    owner, _, name = parameter.partition(".")
    if owner == "lora":
        index, _, part = name.partition(".")
        name = f"{experts.wrapper_of(modules[int(index)], modules)}.{_KEYS[part]}"
    return KEY_PREFIX + name


def stored_tensors(weights: Mapping[str, Tensor], modules: Sequence[str]) -> dict[str, Tensor]:
    """A network's trained parameters, as PEFT stores them."""
    tensors = dict(weights)
    for index in range(len(modules)):
        a, b = f"lora.{index}.lora_A", f"lora.{index}.lora_B"
        if len(tensors[a].shape) == 3:
            tensors[a], tensors[b] = experts.packed(tensors[a], tensors[b])
    return {stored_key(name, modules): tensor for name, tensor in tensors.items()}


def for_both_classes(
    tensors: Mapping[str, Tensor], config: Json, skeleton: Any
) -> tuple[dict[str, Tensor], Json]:
    """A model such as Qwen3.5 loads whole, or as its language model alone with shorter names.

    PEFT passes over factors that are named for the other class, so each is stored under both.
    """
    if not has_text_class(skeleton):
        return dict(tensors), config
    twins = {KEY_PREFIX + text_alone(key.removeprefix(KEY_PREFIX)): t for key, t in tensors.items()}
    config = dict(config)
    for key in ("target_modules", "target_parameters"):
        if isinstance(names := config.get(key), list):
            config[key] = sorted({*names, *map(text_alone, names)})
    if isinstance(tables := config.get("trainable_token_indices"), dict):
        config["trainable_token_indices"] = {n.rpartition(".")[2]: t for n, t in tables.items()}
    return {**tensors, **twins}, config


def token_tables(model: Checkpoint, skeleton: Any) -> dict[str, Tensor]:
    """The embedding and any head of its own, by the names of their modules."""
    names = {module: name for name, module in skeleton.named_modules()}
    modules = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    stored = embedding_name(model), head_name(model)
    return {names[m]: model[name] for m, name in zip(modules, stored, strict=True) if name}


def stored_rows(
    tables: Mapping[str, Tensor], tokens: Sequence[int], changes: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The trained rows whole, as PEFT stores them."""
    found = {}
    for (module, table), change in zip(tables.items(), changes, strict=True):
        rows = take_rows(table, np.array(tokens)).astype(FLOAT32).numpy() + change.numpy()
        found[f"{KEY_PREFIX}{module}.{ROWS}"] = Tensor.of(rows, module)
    return found


def new_updates(method: Method, skeleton: Any, linears: Mapping[str, Shape], seed: int) -> Lora:
    mixture = mixture_shapes(skeleton)
    shapes = {**linears, **mixture}
    names = targets.chosen(linears, mixture, method.targets)
    scale = method.alpha / (math.sqrt(method.rank) if method.rslora else method.rank)
    dropout = method.dropout or 0.0
    if (dropout or method.dora) and mixture.keys() & names:
        raise _no_variants("--dora" if method.dora else "--dropout")
    return new_lora({name: shapes[name] for name in names}, method.rank, scale, seed, dropout)


def _no_variants(option: str) -> InputError:
    return InputError(
        f"PEFT cannot load an adapter that has {option} and changes experts or routers. Leave out "
        f"{option}, or give --targets that match only linear layers."
    )


def config_of(method: Method, lora: Lora, skeleton: Any, head: Collection[str]) -> Json:
    """The adapter_config.json of a new adapter."""
    mixture = mixture_shapes(skeleton).keys()
    config = new_config(
        rank=method.rank,
        alpha=method.alpha,
        targets=lora.keys() - mixture,
        modules={name for name, _ in skeleton.named_modules()},
        fan_in_fan_out=any(is_transposed(skeleton, name) for name in lora.keys() - mixture),
        parameters=lora.keys() & mixture,
        mixture=mixture,
    )
    config |= {"use_rslora": method.rslora, "use_dora": method.dora}
    if any(name.endswith(GATE_UP) for name in lora.keys() & mixture):
        doubled, alpha = rf"experts\.{GATE_UP}", method.alpha * (2**0.5 if method.rslora else 2)
        config |= {"rank_pattern": {doubled: 2 * method.rank}, "alpha_pattern": {doubled: alpha}}
    if head:
        saved = {
            name.rpartition(".")[0] if "pooler" in name else name.split(".")[0] for name in head
        }
        config |= {"task_type": "SEQ_CLS", "modules_to_save": sorted(saved)}
    return config


def read_lora(
    adapter: Checkpoint, skeleton: Any, head: Collection[str], dropout: float
) -> tuple[Lora, dict[str, torch.Tensor | None]]:
    """A stored adapter's updates, and DoRA's magnitudes by module."""
    config, mixture = read_config(adapter), mixture_shapes(skeleton)
    shapes: dict[str, Shape] = {**linear_shapes(skeleton), **mixture}
    changes = {
        name: parts
        for name, parts in changes_of(adapter).items()
        if name not in head and parts.keys() != {"token_rows"}
    }
    modules = {name if name in mixture else f"{name}.weight": name for name in shapes}
    lora, problems = {}, []
    magnitudes: dict[str, torch.Tensor | None] = {}
    for name, weight in matched(changes, modules).items():
        module, key, stored = modules.get(weight), config.key_of(name), dict(changes[name])
        if module is None or stored.keys() - {"magnitude"} != {"a", "b"}:
            problems.append(f"{name} is not changed by LoRA factors of a linear layer")
            continue
        if dropout and module in mixture:
            raise _no_variants("--dropout")
        (*stack, outputs, inputs), rank = shapes[module], config.rank_of(key)
        ranks = rank * math.prod(stack)
        expected = {"a": (ranks, inputs), "b": (outputs, ranks), "magnitude": (outputs,)}
        if any(part.shape != expected[role] for role, part in stored.items()):
            problems.append(f"{name}'s factors are not of rank {rank} for {list(shapes[module])}")
            continue
        if stack:
            stored["a"], stored["b"] = experts.unpacked(stored["a"], stored["b"], *stack)
        parts = {role: to_torch(tensor, torch.float32) for role, tensor in stored.items()}
        lora[module] = Update(parts["a"], parts["b"], config.scale_of(key), dropout)
        if "magnitude" in parts:
            magnitudes[module] = parts["magnitude"]
    refuse_any(
        problems,
        f"{adapter.name} cannot be trained further on this model",
        "If it fits the model, fold it in and train a new adapter: afinar train MODEL+ADAPTER.",
    )
    return lora, magnitudes


def warnings(model: Checkpoint, skeleton: Any, lora: Lora, patterns: Sequence[str]) -> list[str]:
    """What a user should know of an adapter before it is trained."""
    mixture, places, found = mixture_shapes(skeleton), places_in(model), []
    # Folding runs without transformers, and knows only some of its loader's renamings.
    weights = [name if name in mixture else f"{name}.weight" for name in lora]
    if lost := [name for name, place in matched(weights, places).items() if place not in places]:
        found.append(
            f"This adapter will load in PEFT, but afinar cannot fold or evaluate it: {len(lost)} "
            f"of its layers' weights, such as {lost[0]}, have other names in {model.name}. "
            "Leave those out with --targets, or use --full."
        )
    stacks = {name: math.prod(shape) for name, shape in mixture.items() if len(shape) == 3}
    is_meant = patterns and not any(targets.reached(stacks, pattern) for pattern in patterns)
    if lora and stacks and not (lora.keys() & stacks or is_meant):
        found.append(
            f"The adapter leaves out the experts, which are "
            f"{sum(stacks.values()) / model.parameters:.0%} of the weights. "
            f"--targets {targets.EVERYTHING} adapts them too."
        )
    return found
