"""A plain LoRA adapter as the GGUF file that llama.cpp's --lora takes."""

import math
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from afinar.adapters import experts
from afinar.adapters.config import LoraConfig, read_config
from afinar.adapters.folding import named_once
from afinar.architectures import tensors
from afinar.architectures.family import Family, Storage
from afinar.architectures.layouts import TRANSPOSED, same_shape
from afinar.architectures.metadata import Metadata
from afinar.architectures.slots import Slot
from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.views import transposed
from afinar.errors import InputError, refuse_any

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_ROUTERS = ("ffn_gate_inp", "ffn_gate_inp_shexp")


def converted(
    adapter: Checkpoint, settings: Json, family: Family
) -> tuple[Metadata, dict[str, Tensor], list[str]]:
    """The adapter's metadata, tensors and warnings, given its base's settings."""
    config = read_config(adapter)
    wrappers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    problems = [] if adapter else ["it has no tensors"]
    for key, tensor in named_once(adapter).items():
        if match := _FACTOR.fullmatch(key):
            wrappers[match[1]][match[2] or match[3]] = tensor
        else:
            problems.append(f"{key} is not a LoRA factor")
    pairs = {
        experts.parameter_of(wrapper, wrappers, config) or f"{wrapper}.weight": pair
        for wrapper, pair in wrappers.items()
    }
    slots = tensors.slots_of(pairs, settings, family)
    stored: dict[str, Tensor] = {}
    for name, pair in pairs.items():
        module = name.removesuffix(".weight")
        try:
            if name not in slots or not _is_adapted(slots[name], family):
                raise InputError("llama.cpp adapts no such module")
            stored |= _factors(config.key_of(name), pair, slots[name], config)
        except InputError as error:
            problems.append(f"{module}: {error}")
    refuse_any(
        problems,
        f"llama.cpp cannot apply {adapter.name} as an adapter",
        "Fold it into its base instead, by writing MODEL+ADAPTER as a model.",
    )
    metadata = {
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": np.float32(config.alpha),
    }
    return metadata, stored, []


def _is_adapted(slot: Slot, family: Family) -> bool:
    role = next(iter(slot.gguf_shapes)).split(".")[-2]
    is_linear = slot.storage is Storage.ANY or (role in _ROUTERS and len(slot.shape) == 2)
    return is_linear and not slot.is_stack and role not in family.unadapted


def _factors(
    module: str, pair: dict[str, Tensor], slot: Slot, config: LoraConfig
) -> dict[str, Tensor]:
    is_embedding = tensors.EMBEDDING in slot.gguf_shapes
    if (is_embedding or tensors.HEAD in slot.gguf_shapes) and slot.settings["tie_word_embeddings"]:
        raise InputError("llama.cpp cannot adapt an embedding that is also the head")
    if pair.keys() != {"A", "B"}:
        raise InputError("one of its two factors is missing")
    a, b, rank = pair["A"], pair["B"], config.rank_of(module)
    layouts = slot.weight.layouts
    outputs, inputs = slot.shape[-2:][:: -1 if is_embedding or TRANSPOSED in layouts else 1]
    ranks = rank * math.prod(slot.shape[:-2])  # each expert has its own
    if (b.shape, a.shape) != ((outputs, ranks), (ranks, inputs)):
        raise InputError(
            f"its factors are {list(b.shape)} and {list(a.shape)}, and the base needs "
            f"{[outputs, ranks]} and {[ranks, inputs]}"
        )
    if len(slot.shape) == 3:
        a, b = experts.unpacked(a, b, slot.shape[0])
    # llama.cpp scales every module by the one alpha over the module's rank. B takes the rest.
    b = _scaled(b, config.scale_of(module) / (config.alpha / rank or 1))
    for layout in layouts:  # A has the weight's columns, and B its rows
        if layout.groups:
            a = layout.apply(a, slot.settings)
        elif layout.shape is same_shape:
            b = layout.apply(b, slot.settings)
    factors: dict[str, Tensor] = {}
    for name, rows in zip(slot.gguf_shapes, slot.split(b), strict=True):
        factors |= {f"{name}.lora_a": transposed(a) if is_embedding else a, f"{name}.lora_b": rows}
    return factors


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return tensor
    return replace(tensor.astype(FLOAT32), read=lambda rows: tensor.values(rows) * factor)
