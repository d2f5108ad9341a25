"""DeepSeek V3. llama.cpp attends in the latent space, as one head of keys for all queries."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from afinar.architectures.families import experts
from afinar.architectures.families.common import (
    ATTENTION_NORM,
    DEFAULTS,
    ENDS,
    EPSILON,
    MLP_NORM,
    MLP_SIZE,
    SILU,
    SIZES,
    WIDTH,
    changed,
    layer,
    part,
    without,
)
from afinar.architectures.family import Family, OneOf, Setting, Storage, Trait, Weight
from afinar.architectures.layouts import TRANSPOSED, reshaping
from afinar.architectures.metadata import Metadata, scalar
from afinar.checkpoint import Json

_HEADS, _Q_RANK, _KV_RANK = "num_attention_heads", "q_lora_rank", "kv_lora_rank"
_STILL, _ROTATED, _VALUE = "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
_ROTATED_SIZE = Setting(_ROTATED, "rope.dimension_count")
_LITE_DEPTHS = (26, 27)


def _queries(settings: Json) -> int:
    return int(settings[_HEADS] * (settings[_STILL] + settings[_ROTATED]))


def _latent(settings: Json) -> int:
    return int(settings[_KV_RANK] + settings[_ROTATED])


def _expanded(settings: Json) -> int:
    return int(settings[_HEADS] * (settings[_STILL] + settings[_VALUE]))


def _values(settings: Json) -> int:
    return int(settings[_HEADS] * settings[_VALUE])


_BY_HEAD = reshaping(
    lambda shape, settings: (settings[_HEADS], shape[0] // settings[_HEADS], shape[1]),
    lambda shape: (shape[0] * shape[1], shape[2]),
)
_WHOLE = layer("self_attn.kv_b_proj", "attn_kv_b", _expanded, _KV_RANK)
_SPLIT = replace(
    _WHOLE,
    gguf=(part("attn_k_b", _STILL, layouts=(TRANSPOSED,)), part("attn_v_b", _VALUE)),
    layouts=(_BY_HEAD,),
    storage=Storage.FLOATS,  # its blocks would have to run both ways
)
_LOW_RANK_QUERIES = (
    layer("self_attn.q_a_proj", "attn_q_a", _Q_RANK, WIDTH),
    layer("self_attn.q_a_layernorm", "attn_q_a_norm", _Q_RANK),
    layer("self_attn.q_b_proj", "attn_q_b", _queries, _Q_RANK),
)
_ATTENTION: tuple[Weight | OneOf, ...] = (
    layer("self_attn.q_proj", "attn_q", _queries, WIDTH, when=lambda s: not s[_Q_RANK]),
    *changed(_LOW_RANK_QUERIES, when=lambda settings: bool(settings[_Q_RANK])),
    layer("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", _latent, WIDTH),
    layer("self_attn.kv_a_layernorm", "attn_kv_a_norm", _KV_RANK),
    OneOf(((_SPLIT,), (_WHOLE,))),  # early files have it whole
    layer("self_attn.o_proj", "attn_output", WIDTH, _values),
)


def _differences(settings: Json) -> Iterator[str]:
    if settings[_Q_RANK] and (depth := settings["num_hidden_layers"]) in _LITE_DEPTHS:
        yield f"{_Q_RANK} is set, and llama.cpp takes a model of {depth} layers to have none"
    rope = settings["rope_parameters"]
    if rope.get("rope_type", rope.get("type")) == "yarn" and not (
        rope.get("mscale") and rope["mscale"] == rope.get("mscale_all_dim")
    ):
        yield "YaRN's mscale and mscale_all_dim are not one number, as llama.cpp takes them to be"


def _write(settings: Json) -> Metadata:
    sizes = {
        "head_count_kv": 1,
        "key_length": _latent(settings),
        "value_length": settings[_KV_RANK],
        "key_length_mla": settings[_STILL] + settings[_ROTATED],
        _Q_RANK: settings[_Q_RANK] or 0,
    }
    return {f"attention.{key}": np.uint32(size) for key, size in sizes.items()}


def _read(metadata: Metadata) -> Json:
    key, value = (
        scalar(metadata, f"{name}_mla", int) or scalar(metadata, name, int)
        for name in ("attention.key_length", "attention.value_length")
    )
    return {_STILL: key - scalar(metadata, _ROTATED_SIZE.gguf_key, int), _VALUE: value}


FAMILIES = (
    Family(
        name="deepseek2",
        model_type="deepseek_v3",
        model_class="DeepseekV3ForCausalLM",
        weights=(*ENDS, ATTENTION_NORM, *_ATTENTION, MLP_NORM, *experts.BALANCED),
        settings=(
            *(*SIZES, MLP_SIZE, EPSILON, *experts.BALANCED_SETTINGS, _ROTATED_SIZE),
            Setting(_Q_RANK, f"attention.{_Q_RANK}", optional=True),
            Setting(_KV_RANK, f"attention.{_KV_RANK}"),
            Setting(_STILL, "attention.key_length_mla"),  # to which `_write` adds the rotated part
            Setting(_VALUE, "attention.value_length_mla"),
        ),
        assumed=SILU | {"rope_interleave": (True,), "attention_bias": (False,)},
        defaults=DEFAULTS
        | {_Q_RANK: 1536, _KV_RANK: 512, _STILL: 128, _ROTATED: 64, _VALUE: 128}
        | {"first_k_dense_replace": 3, "n_shared_experts": 1, "n_group": 8, "topk_group": 4}
        | {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "num_nextn_predict_layers": 1},
        gguf_defaults=experts.BALANCED_GGUF_DEFAULTS,
        spellings=experts.BALANCED_SPELLINGS,
        traits=(
            experts.sigmoid_routing(is_default=False),
            Trait(differences=_differences, write=_write, read=_read),
            without("head_dim"),
        ),
        scalings=("yarn",),
        rotated=_ROTATED,
        yarn_log_unit=0.1,
        unadapted=("attn_q", "attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_kv_b", "output"),
    ),
)
