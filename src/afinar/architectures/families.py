"""The model families that can be written to GGUF and read from it: a row each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from afinar.checkpoint import Json
from afinar.errors import InputError


@dataclass(frozen=True)
class Setting:
    """One value that a config and a GGUF file both hold."""

    config_key: str
    gguf_key: str
    stored_as: Callable[[Any], Any] = np.uint32


@dataclass(frozen=True)
class Family:
    name: str
    """GGUF's `general.architecture`."""
    model_types: tuple[str, ...]
    """transformers' names for it. A file is read back as the first."""
    model_class: str
    settings: tuple[Setting, ...]
    modules: Mapping[str, str]
    """transformers' module names to GGUF's, with {} for the layer number."""
    interleaved_rotary: bool = False
    """Whether llama.cpp pairs neighbouring rows of Q and K, where transformers pairs halves."""


_DECODER_SETTINGS = (
    Setting("num_hidden_layers", "block_count"),
    Setting("max_position_embeddings", "context_length"),
    Setting("hidden_size", "embedding_length"),
    Setting("intermediate_size", "feed_forward_length"),
    Setting("num_attention_heads", "attention.head_count"),
    Setting("num_key_value_heads", "attention.head_count_kv"),
    Setting("head_dim", "attention.key_length"),
    Setting("head_dim", "attention.value_length"),
    Setting("rms_norm_eps", "attention.layer_norm_rms_epsilon", np.float32),
    Setting("rope_theta", "rope.freq_base", np.float32),
    Setting("vocab_size", "vocab_size"),
)

_DECODER_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
    "model.norm": "output_norm",
    "lm_head": "output",
}

FAMILIES = (
    Family(
        "llama",
        ("llama", "mistral"),
        "LlamaForCausalLM",
        (*_DECODER_SETTINGS, Setting("head_dim", "rope.dimension_count")),
        _DECODER_MODULES,
        interleaved_rotary=True,
    ),
)


def family_of(config: Json) -> Family:
    known = [model_type for family in FAMILIES for model_type in family.model_types]
    if not config:
        raise InputError("A GGUF file needs the model's config.json, and this model has none.")
    for family in FAMILIES:
        if config.get("model_type") in family.model_types:
            return family
    raise InputError(
        f"Models of type '{config.get('model_type')}' cannot be written as GGUF. "
        f"These can: {', '.join(known)}."
    )


def family_named(name: object) -> Family:
    for family in FAMILIES:
        if family.name == name:
            return family
    known = ", ".join(family.name for family in FAMILIES)
    raise InputError(f"GGUF architecture '{name}' cannot be read. These can: {known}.")
