"""The weights and settings that most decoders share, and the means to write a table briefly."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from afinar.architectures.family import GLOBAL, LAYER, Part, Setting, Size, Trait, Weight
from afinar.checkpoint import Json

Weights = tuple[Weight, ...]

WIDTH, INNER, HEAD_SIZE, VOCABULARY = "hidden_size", "intermediate_size", "head_dim", "vocab_size"


def queries(settings: Json) -> int:
    return int(settings[HEAD_SIZE] * settings["num_attention_heads"])


def keys(settings: Json) -> int:
    return int(settings[HEAD_SIZE] * settings["num_key_value_heads"])


def queries_keys_values(settings: Json) -> int:
    return queries(settings) + 2 * keys(settings)


def twice(key: str) -> Size:
    return lambda settings: 2 * settings[key]


def attends_globally(settings: Json) -> bool:
    return bool(settings["layer_types"][settings[LAYER]] == GLOBAL)


def outer(name: str, gguf_name: str, *axes: Size, **details: Any) -> Weight:
    """The weight of a module outside the layers."""
    return Weight(f"{name}.weight", f"{gguf_name}.weight", axes, **details)


def parameter(name: str, gguf: str | tuple[Part, ...], *axes: Size, **details: Any) -> Weight:
    """A tensor of each layer, by its whole names there."""
    gguf = f"blk.{{layer}}.{gguf}" if isinstance(gguf, str) else gguf
    return Weight(f"model.layers.{{layer}}.{name}", gguf, axes, **details)


def layer(name: str, gguf: str | tuple[Part, ...], *axes: Size, **details: Any) -> Weight:
    """The weight of a module of each layer."""
    gguf = f"{gguf}.weight" if isinstance(gguf, str) else gguf
    return parameter(f"{name}.weight", gguf, *axes, **details)


def part(gguf_name: str, rows: Size, **details: Any) -> Part:
    return Part(f"blk.{{layer}}.{gguf_name}.weight", rows, **details)


def changed(weights: Weights, *endings: str, **changes: Any) -> Weights:
    """With changes to those whose modules' GGUF names end in one of `endings`, or to all."""
    names = tuple(f"{ending}.weight" for ending in endings) or ("",)
    return tuple(replace(w, **changes) if str(w.gguf).endswith(names) else w for w in weights)


def gated_mlp(module: str, width: Size, suffix: str = "") -> Weights:
    return (
        layer(f"{module}.gate_proj", f"ffn_gate{suffix}", width, WIDTH),
        layer(f"{module}.up_proj", f"ffn_up{suffix}", width, WIDTH),
        layer(f"{module}.down_proj", f"ffn_down{suffix}", WIDTH, width),
    )


EMBEDDING = outer("model.embed_tokens", "token_embd", VOCABULARY, WIDTH)
"""Every table starts with its embedding."""
HEAD = outer("lm_head", "output", VOCABULARY, WIDTH)
ENDS = (EMBEDDING, outer("model.norm", "output_norm", WIDTH), HEAD)
ATTENTION_NORM = layer("input_layernorm", "attn_norm", WIDTH)
ATTENTION_OUTPUT = layer("self_attn.o_proj", "attn_output", WIDTH, queries)
ATTENTION = (
    layer("self_attn.q_proj", "attn_q", queries, WIDTH),
    layer("self_attn.k_proj", "attn_k", keys, WIDTH),
    layer("self_attn.v_proj", "attn_v", keys, WIDTH),
    ATTENTION_OUTPUT,
)
QKV = ("attn_q", "attn_k", "attn_v")
HEAD_NORMS = (
    layer("self_attn.q_norm", "attn_q_norm", HEAD_SIZE),
    layer("self_attn.k_norm", "attn_k_norm", HEAD_SIZE),
)
MLP_NORM = layer("post_attention_layernorm", "ffn_norm", WIDTH)
POST_ATTENTION_NORM = layer("post_attention_layernorm", "post_attention_norm", WIDTH)
POST_MLP_NORM = layer("post_feedforward_layernorm", "post_ffw_norm", WIDTH)
MLP = gated_mlp("mlp", INNER)
FUSED_MLP = (layer("mlp.gate_up_proj", "ffn_up", twice(INNER), WIDTH), MLP[-1])
TRUNK = (*ENDS, ATTENTION_NORM, *ATTENTION, MLP_NORM)
"""A decoder but for its MLPs."""

SIZES = (
    Setting("num_hidden_layers", "block_count"),
    Setting("max_position_embeddings", "context_length"),
    Setting(WIDTH, "embedding_length"),
    Setting("num_attention_heads", "attention.head_count"),
)
MLP_SIZE = Setting(INNER, "feed_forward_length")
EPSILON = Setting("rms_norm_eps", "attention.layer_norm_rms_epsilon", np.float32)
KEY_HEADS = Setting("num_key_value_heads", "attention.head_count_kv")
HEAD_SIZES = (
    Setting(HEAD_SIZE, "attention.key_length"),
    Setting(HEAD_SIZE, "attention.value_length"),
)
SETTINGS = (*SIZES, MLP_SIZE, KEY_HEADS, *HEAD_SIZES, EPSILON)

SILU = {"hidden_act": ("silu", "swish")}
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False}


def _too_wide_or_narrow(settings: Json) -> Iterator[str]:
    if (total := queries(settings)) != settings[WIDTH]:
        yield f"the heads add up to {total}, and llama.cpp needs the width, {settings[WIDTH]}"


HEADS_FILL_THE_WIDTH = Trait(differences=_too_wide_or_narrow)


def without(*dropped: str) -> Trait:
    """For settings that the family's configs do not have."""
    return Trait(respell=lambda config: {k: v for k, v in config.items() if k not in dropped})
