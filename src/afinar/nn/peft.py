"""A trainable adapter, to and from PEFT's files."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from afinar.adapters.config import new_config, read_config
from afinar.adapters.folding import KEY_PREFIX, changes_of
from afinar.adapters.method import Method
from afinar.adapters.token_rows import ROWS
from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.names import embedding_name, head_name, match_prefix
from afinar.checkpoint.views import take_rows
from afinar.errors import refuse_any
from afinar.nn.loading import to_torch
from afinar.nn.lora import Lora, Update, is_transposed, linear_shapes

_KEYS = {
    "lora_A": "lora_A.weight",
    "lora_B": "lora_B.weight",
    "magnitude": "lora_magnitude_vector",
}


def stored_key(parameter: str, modules: Sequence[str]) -> str:
    """PEFT's name for a network's parameter. `modules` are those that its updates change."""
    owner, _, name = parameter.partition(".")
    if owner == "lora":
        index, _, part = name.partition(".")
        name = f"{modules[int(index)]}.{_KEYS[part]}"
    return KEY_PREFIX + name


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


def config_of(method: Method, lora: Lora, skeleton: Any, head: Collection[str]) -> Json:
    """The adapter_config.json of a new adapter."""
    config = new_config(
        rank=method.rank,
        alpha=method.alpha,
        targets=set(lora),
        modules={name for name, _ in skeleton.named_modules()},
        fan_in_fan_out=any(is_transposed(skeleton, name) for name in lora),
    )
    config |= {"use_rslora": method.rslora, "use_dora": method.dora}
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
    config, shapes = read_config(adapter), linear_shapes(skeleton)
    changes = {
        name: parts
        for name, parts in changes_of(adapter).items()
        if name not in head and parts.keys() != {"token_rows"}
    }
    renamed = match_prefix(changes, {f"{module}.weight" for module in shapes})
    lora, problems = {}, []
    magnitudes: dict[str, torch.Tensor | None] = {}
    for name, stored in changes.items():
        module, own_name = (each.rpartition(".")[0] for each in (renamed.get(name, name), name))
        if module not in shapes or stored.keys() - {"magnitude"} != {"a", "b"}:
            problems.append(f"{name} is not changed by LoRA factors of a linear layer")
            continue
        parts = {role: to_torch(tensor, torch.float32) for role, tensor in stored.items()}
        (outputs, inputs), rank = shapes[module], config.rank_of(own_name)
        expected = {"a": (rank, inputs), "b": (outputs, rank), "magnitude": (outputs,)}
        if any(part.shape != expected[role] for role, part in parts.items()):
            problems.append(f"{name}'s factors are not of rank {rank} for {[outputs, inputs]}")
            continue
        lora[module] = Update(parts["a"], parts["b"], config.scale_of(own_name), dropout)
        if "magnitude" in parts:
            magnitudes[module] = parts["magnitude"]
    refuse_any(
        problems,
        f"{adapter.name} cannot be trained further on this model",
        "If it fits the model, fold it in and train a new adapter: afinar train MODEL+ADAPTER.",
    )
    return lora, magnitudes
