"""Llama, and those that differ from it in little: Mistral, Mixtral, Ministral 3 and SmolLM3."""

from collections.abc import Iterator

import numpy as np

from afinar.architectures.families import experts, windows
from afinar.architectures.families.common import (
    DEFAULTS,
    INNER,
    MLP,
    QKV,
    SETTINGS,
    SILU,
    TRUNK,
    changed,
)
from afinar.architectures.family import Family, OneOf, Trait
from afinar.architectures.layouts import INTERLEAVED
from afinar.architectures.metadata import Metadata, scalar
from afinar.checkpoint import Json

ALL_SCALINGS = ("linear", "yarn", "llama3", "longrope")
_TRUNK = changed(TRUNK, "attn_q", "attn_k", layouts=(INTERLEAVED,))
BIASED_TRUNK = changed(_TRUNK, *QKV, "attn_output", bias="attention_bias")
BIASED_MLP = changed(MLP, bias="mlp_bias")

_MIXTRAL_EXPERTS = experts.separate("block_sparse_moe.experts", INNER, ("w1", "w3", "w2"))
_MIXTRAL = OneOf(
    (
        (experts.router("block_sparse_moe.gate"), *_MIXTRAL_EXPERTS),
        (experts.ROUTER, *experts.fused("mlp.experts", INNER)),
    )
)

_BETA, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"
_TEMPERATURE, _GGUF_ORIGINAL = "attention.temperature_scale", "rope.scaling.original_context_length"


def _write_temperature(settings: Json) -> Metadata:
    rope = settings["rope_parameters"]
    if not rope.get(_BETA):
        return {}
    return {_TEMPERATURE: np.float32(rope[_BETA]), _GGUF_ORIGINAL: np.uint32(rope[_ORIGINAL])}


def _read_temperature(metadata: Metadata) -> Json:
    original = scalar(metadata, _GGUF_ORIGINAL, int) or scalar(metadata, "context_length", int)
    return {_BETA: scalar(metadata, _TEMPERATURE, float, 0.0), _ORIGINAL: original}


def _temperature_among_rotary(config: Json) -> Json:
    rope = {key: config.pop(key) for key in (_BETA, _ORIGINAL, "rope_theta")}
    scaling = config.pop("rope_scaling") or {"rope_type": "default"}
    return config | {"rope_parameters": rope | scaling}


_WARMER_QUERIES = Trait(
    write=_write_temperature, read=_read_temperature, respell=_temperature_among_rotary
)
"""Queries grow with the logarithm of their position, in units of the original context."""
_MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, _ORIGINAL: 16384}
_MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, _BETA: 0.1}


def _rotating(depth: int, period: int = 4) -> list[int]:
    return [int((layer + 1) % period != 0) for layer in range(depth)]


def _other_layers_rotate(settings: Json) -> Iterator[str]:
    depth, period = settings["num_hidden_layers"], settings.get("no_rope_layer_interval", 4)
    if (settings.get("no_rope_layers") or _rotating(depth, period))[:depth] != _rotating(depth):
        yield "no_rope_layers differs from llama.cpp's rule, by which every fourth does not rotate"


FAMILIES = (
    Family(
        name="llama",
        model_type="llama",
        model_class="LlamaForCausalLM",
        weights=(*BIASED_TRUNK, *BIASED_MLP),
        settings=SETTINGS,
        assumed=SILU,
        defaults=DEFAULTS | {"max_position_embeddings": 2048},
        scalings=ALL_SCALINGS,
    ),
    Family(
        name="llama",
        model_type="mistral",
        model_class="MistralForCausalLM",
        weights=(*_TRUNK, *MLP),
        settings=(*SETTINGS, windows.OPTIONAL_WINDOW),
        assumed=SILU,
        defaults=DEFAULTS | {"num_key_value_heads": 8, "sliding_window": 4096},
        traits=(windows.IGNORED,),
        scalings=ALL_SCALINGS,
    ),
    Family(
        name="llama",
        model_type="mixtral",
        model_class="MixtralForCausalLM",
        weights=(*_TRUNK, _MIXTRAL),
        settings=(*SETTINGS, *experts.COUNTS, windows.OPTIONAL_WINDOW),
        assumed=SILU,
        defaults=DEFAULTS
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8}
        | {"num_experts": 8, "num_experts_per_tok": 2},
        spellings=experts.LOCAL_EXPERTS,
        traits=(windows.IGNORED,),
        scalings=ALL_SCALINGS,
        gguf_marker="expert_count",
    ),
    Family(
        name="mistral3",
        model_type="ministral3",
        model_class="Ministral3ForCausalLM",
        weights=(*_TRUNK, *MLP),
        settings=(*SETTINGS, windows.OPTIONAL_WINDOW),
        assumed=SILU,
        defaults=DEFAULTS
        | {"rms_norm_eps": 1e-5, "num_key_value_heads": 8, "head_dim": 128}
        | {"rope_parameters": _MINISTRAL_ROPE},
        traits=(windows.IGNORED, _WARMER_QUERIES),
        yarn_log_unit=1.0,
    ),
    Family(
        name="smollm3",
        model_type="smollm3",
        model_class="SmolLM3ForCausalLM",
        weights=(*_TRUNK, *MLP),
        settings=SETTINGS,
        assumed=SILU | {"use_sliding_window": (False,)},
        defaults=DEFAULTS
        | {"tie_word_embeddings": True, "rope_theta": 2e6, "num_key_value_heads": 4},
        traits=(Trait(differences=_other_layers_rotate),),
    ),
)
