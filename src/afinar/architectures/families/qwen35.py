"""Qwen3.5, dense and with experts: gated delta networks, with attention in every fourth layer."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from afinar.architectures.families import experts, qwen, windows
from afinar.architectures.families.common import (
    ATTENTION,
    ATTENTION_NORM,
    DEFAULTS,
    ENDS,
    HEAD_NORMS,
    MLP,
    MLP_SIZE,
    POST_ATTENTION_NORM,
    SETTINGS,
    SILU,
    WIDTH,
    attends_globally,
    changed,
    layer,
    parameter,
    queries,
)
from afinar.architectures.family import GLOBAL, Family, Setting, Storage, Trait
from afinar.architectures.layouts import PLUS_ONE, columns_in, pointwise, rows_in, squeezed
from afinar.architectures.metadata import Metadata, plain, scalar
from afinar.checkpoint import Array, Json

_KEY_HEADS, _VALUE_HEADS = "linear_num_key_heads", "linear_num_value_heads"
_KEY_SIZE, _VALUE_SIZE = "linear_key_head_dim", "linear_value_head_dim"
_KERNEL, _LINEAR = "linear_conv_kernel_dim", "linear_attention"
_INTERVAL, _RECURRENT = "full_attention_interval", "attention.recurrent_layers"


def _values(settings: Json) -> int:
    return int(settings[_VALUE_HEADS] * settings[_VALUE_SIZE])


def _queries_and_keys(settings: Json) -> int:
    return int(2 * settings[_KEY_HEADS] * settings[_KEY_SIZE])


def _channels(settings: Json) -> int:
    return _queries_and_keys(settings) + _values(settings)


def _groups(settings: Json) -> tuple[int, int]:
    """The key heads, and the value heads that each serves."""
    return settings[_KEY_HEADS], settings[_VALUE_HEADS] // settings[_KEY_HEADS]


def _tiled(rows: int, settings: Json) -> Array:
    """transformers keeps a key head's value heads together. llama.cpp takes the keys in turn."""
    return np.arange(rows).reshape(*_groups(settings), -1).swapaxes(0, 1).ravel()


def _values_tiled(rows: int, settings: Json) -> Array:
    start = _queries_and_keys(settings)
    return np.concatenate([np.arange(start), start + _tiled(rows - start, settings)])


_TILED, _VALUES_TILED = rows_in(_tiled), rows_in(_values_tiled)
_DECAY = pointwise(lambda logs: -np.exp(logs), lambda rates: np.log(-rates))

_DELTA_NETWORK = (
    layer("linear_attn.in_proj_qkv", "attn_qkv", _channels, WIDTH, layouts=(_VALUES_TILED,)),
    layer("linear_attn.in_proj_z", "attn_gate", _values, WIDTH, layouts=(_TILED,)),
    layer("linear_attn.in_proj_a", "ssm_alpha", _VALUE_HEADS, WIDTH, layouts=(_TILED,)),
    layer("linear_attn.in_proj_b", "ssm_beta", _VALUE_HEADS, WIDTH, layouts=(_TILED,)),
    parameter("linear_attn.A_log", "ssm_a", _VALUE_HEADS, layouts=(_TILED, _DECAY)),
    parameter("linear_attn.dt_bias", "ssm_dt.bias", _VALUE_HEADS, layouts=(_TILED,)),
    layer(
        *("linear_attn.conv1d", "ssm_conv1d", _channels, 1, _KERNEL),
        layouts=(squeezed(1), _VALUES_TILED),
        storage=Storage.FLOAT32,
    ),
    layer("linear_attn.norm", "ssm_norm", _VALUE_SIZE),
    layer("linear_attn.out_proj", "ssm_out", WIDTH, _values, layouts=(columns_in(_groups),)),
)
_GATED_ATTENTION = changed(
    (*ATTENTION, *HEAD_NORMS), "attn_q", axes=(lambda settings: 2 * queries(settings), WIDTH)
)
_ATTENDING = changed(_GATED_ATTENTION, when=attends_globally)
_TRUNK = (
    *changed(
        (*ENDS, ATTENTION_NORM, POST_ATTENTION_NORM, *_ATTENDING), "norm", layouts=(PLUS_ONE,)
    ),
    *changed(_DELTA_NETWORK, when=lambda settings: not attends_globally(settings)),
)
_SETTINGS = (
    *(row for row in SETTINGS if row is not MLP_SIZE),
    Setting(_KERNEL, "ssm.conv_kernel"),
    Setting(_KEY_SIZE, "ssm.state_size"),
    Setting(_VALUE_SIZE, "ssm.state_size"),
    Setting(_KEY_HEADS, "ssm.group_count"),
    Setting(_VALUE_HEADS, "ssm.time_step_rank"),
)


def _interval(settings: Json) -> int | None:
    return windows.period_of(settings["layer_types"], 4, _LINEAR)


def _differences(settings: Json) -> Iterator[str]:
    if settings[_KEY_SIZE] != settings[_VALUE_SIZE]:
        yield f"{_KEY_SIZE} and {_VALUE_SIZE} differ, and llama.cpp has one size for both"
    if settings[_VALUE_HEADS] % settings[_KEY_HEADS]:
        yield f"{_VALUE_HEADS} is no multiple of {_KEY_HEADS}"


def _irregular(settings: Json) -> Iterator[str]:
    if not _interval(settings):
        yield "The attention layers have no period, so the file needs a llama.cpp newer than 9222."


def _write(settings: Json) -> Metadata:
    share = settings["rope_parameters"]["partial_rotary_factor"]
    metadata = qwen.sections(int(settings["head_dim"] * share))
    if interval := _interval(settings):
        metadata[_INTERVAL] = np.uint32(interval)
    else:
        metadata[_RECURRENT] = np.array([kind != GLOBAL for kind in settings["layer_types"]])
    return metadata | {"ssm.inner_size": np.uint32(_values(settings))}


def _read(metadata: Metadata) -> Json:
    depth = scalar(metadata, "block_count", int)
    kinds = windows.every(scalar(metadata, _INTERVAL, int, 4), depth, _LINEAR)
    if _RECURRENT in metadata:
        kinds = [_LINEAR if flag else GLOBAL for flag in plain(metadata[_RECURRENT])[:depth]]
    if scalar(metadata, "ssm.time_step_rank", int) % scalar(metadata, "ssm.group_count", int):
        raise ValueError("its value heads are no multiple of its key heads")
    return {"layer_types": kinds, qwen.SECTIONS: plain(metadata[qwen.GGUF_SECTIONS])[:3]}


def _respell(config: Json) -> Json:
    rope = {key: config.pop(key) for key in ("rope_theta", "partial_rotary_factor", qwen.SECTIONS)}
    scaling = config.pop("rope_scaling") or {"rope_type": "default"}
    return config | {"rope_parameters": rope | scaling | {"mrope_interleaved": True}}


_HYBRID = Trait(
    differences=_differences, warnings=_irregular, write=_write, read=_read, respell=_respell
)
_DENSE = Family(
    name="qwen35",
    model_type="qwen3_5_text",
    model_class="Qwen3_5ForCausalLM",
    weights=(*_TRUNK, *MLP),
    settings=(*_SETTINGS, MLP_SIZE),
    assumed=SILU,
    defaults=DEFAULTS
    | {"head_dim": 256, "partial_rotary_factor": 0.25, _KERNEL: 4}
    | {_KEY_SIZE: 128, _VALUE_SIZE: 128, _KEY_HEADS: 16, _VALUE_HEADS: 32},
    traits=(_HYBRID,),
    layer_types=windows.rule(4, _INTERVAL, _LINEAR),
)

FAMILIES = (
    _DENSE,
    replace(
        _DENSE,
        name="qwen35moe",
        model_type="qwen3_5_moe_text",
        model_class="Qwen3_5MoeForCausalLM",
        weights=(*_TRUNK, experts.ROUTER, experts.ROUTED, *qwen.SHARED_EXPERT),
        settings=(*_SETTINGS, *experts.COUNTS, experts.EXPERT_SIZE, qwen.SHARED_SIZE),
    ),
)
