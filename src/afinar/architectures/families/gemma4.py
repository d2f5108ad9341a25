"""Gemma 4. Its layers differ in their heads, and its last ones may borrow keys and values."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from afinar.architectures.families import experts, gemma, windows
from afinar.architectures.families.common import (
    ATTENTION,
    ENDS,
    EPSILON,
    HEAD_NORMS,
    HEAD_SIZE,
    INNER,
    KEY_HEADS,
    MLP,
    MLP_SIZE,
    SIZES,
    TANH_GELU,
    VOCABULARY,
    WIDTH,
    attends_globally,
    changed,
    layer,
    outer,
    parameter,
)
from afinar.architectures.family import (
    GLOBAL,
    LAYER,
    LOCAL,
    Family,
    OneOf,
    Setting,
    Storage,
    Trait,
)
from afinar.architectures.metadata import Metadata, plain, scalar
from afinar.checkpoint import Json

_GLOBAL_SIZE, _GLOBAL_HEADS = "global_head_dim", "num_global_key_value_heads"
_BORROWING, _DOUBLED, _K_IS_V = "num_kv_shared_layers", "use_double_wide_mlp", "attention_k_eq_v"
_PER_LAYER, _HEADS = "hidden_size_per_layer_input", KEY_HEADS.config_key


def _lenders(settings: Json) -> int:
    return int(settings["num_hidden_layers"] - settings[_BORROWING])


def _has_keys(settings: Json) -> bool:
    return bool(settings[LAYER] < _lenders(settings))


def _has_values(settings: Json) -> bool:
    return _has_keys(settings) and not (settings.get(_K_IS_V) and attends_globally(settings))


def _has_own_inputs(settings: Json) -> bool:
    return bool(settings[_PER_LAYER])


def _all_inputs(settings: Json) -> int:
    return int(settings["num_hidden_layers"] * settings[_PER_LAYER])


def _of_layer(settings: Json) -> Json:
    own = {INNER: 2 * settings[INNER]} if settings.get(_DOUBLED) and not _has_keys(settings) else {}
    if attends_globally(settings):
        own |= {HEAD_SIZE: settings[_GLOBAL_SIZE], _HEADS: settings[_GLOBAL_HEADS]}
    return own


_ATTENTION = changed((*ATTENTION, *HEAD_NORMS), "attn_k", "attn_k_norm", when=_has_keys, spare=True)
_OWN_INPUTS = (
    outer("model.embed_tokens_per_layer", "per_layer_token_embd", VOCABULARY, _all_inputs),
    outer(
        *("model.per_layer_model_projection", "per_layer_model_proj", _all_inputs, WIDTH),
        storage=Storage.FLOATS,
    ),
    outer("model.per_layer_projection_norm", "per_layer_proj_norm", _PER_LAYER),
    layer("per_layer_input_gate", "inp_gate", _PER_LAYER, WIDTH),
    layer("per_layer_projection", "proj", WIDTH, _PER_LAYER),
    layer("post_per_layer_input_norm", "post_norm", WIDTH),
)
_ROUTING = (
    experts.router("router.proj"),
    parameter("router.scale", "ffn_gate_inp.scale", WIDTH),
    parameter("router.per_expert_scale", "ffn_down_exps.scale", experts.EXPERTS),
    layer("pre_feedforward_layernorm_2", "pre_ffw_norm_2", WIDTH),
    layer("post_feedforward_layernorm_1", "post_ffw_norm_1", WIDTH),
    layer("post_feedforward_layernorm_2", "post_ffw_norm_2", WIDTH),
)
_GATE_UP, _DOWN = changed(experts.fused("experts", experts.EXPERT_WIDTH), when="enable_moe_block")
_EXPERTS = OneOf(
    ((replace(_GATE_UP, gguf="blk.{layer}.ffn_gate_up_exps.weight"), _DOWN), (_GATE_UP, _DOWN))
)


def _layer_types(settings: Json) -> list[str]:
    return [*windows.every(6, settings["num_hidden_layers"] - 1), GLOBAL]


def _derive(settings: Json) -> Json:
    """A config gives the global layers' heads once, or for each of them in `per_layer_config`."""
    kinds = [*settings["layer_types"][:-1], GLOBAL]  # as transformers insists
    if (listed := settings.get("per_layer_config")) is None:
        heads = settings.get(_K_IS_V) and settings.get(_GLOBAL_HEADS)
        return {"layer_types": kinds, _GLOBAL_HEADS: int(heads or settings[_HEADS])}
    usual = {key: settings[key] for key in (HEAD_SIZE, _HEADS)}
    listed = {int(number): usual | own for number, own in listed.items()}
    last = listed.get(len(kinds) - 1, usual)
    for number, kind in enumerate(kinds):
        if listed.get(number, usual) != (last if kind == GLOBAL else usual) or len(last) > 2:
            raise ValueError("per_layer_config may set only the heads, alike in all global layers")
    return {
        "layer_types": kinds,
        _GLOBAL_SIZE: int(last[HEAD_SIZE]),
        _GLOBAL_HEADS: int(last[_HEADS]),
    }


def _differences(settings: Json) -> Iterator[str]:
    lenders = settings["layer_types"][: max(_lenders(settings), 0)]
    if len(lenders) < 2 or (settings[_BORROWING] and lenders[-2:] != [LOCAL, GLOBAL]):
        yield "llama.cpp needs the layers with their own keys to end with a windowed and a global"
    if settings.get(_K_IS_V) and not any(kind == GLOBAL for kind in lenders):
        yield f"{_K_IS_V} is set, and no global layer has keys"


def _write(settings: Json) -> Metadata:
    layers = [settings | {LAYER: number} for number in range(settings["num_hidden_layers"])]
    layers = [own | _of_layer(own) for own in layers]
    metadata: Metadata = {
        windows.PATTERN: np.array([not attends_globally(own) for own in layers]),
        "rope.dimension_count_swa": np.uint32(settings[HEAD_SIZE]),
    }
    for row in (KEY_HEADS, MLP_SIZE):
        if len(set(values := [own[row.config_key] for own in layers])) > 1:
            metadata[row.gguf_key] = np.array(values, np.int32)
        else:
            metadata[row.gguf_key] = np.uint32(values[0])
    return metadata


def _read(metadata: Metadata) -> Json:
    depth = scalar(metadata, "block_count", int)
    kinds = [LOCAL if windowed else GLOBAL for windowed in plain(metadata[windows.PATTERN])]
    heads, widths = (
        np.broadcast_to(metadata[row.gguf_key], depth).tolist() for row in (KEY_HEADS, MLP_SIZE)
    )
    if kinds[-1] != GLOBAL:
        raise ValueError("transformers needs the last layer to be global")
    return {
        "layer_types": kinds,
        _HEADS: heads[kinds.index(LOCAL) if LOCAL in kinds else 0],
        _GLOBAL_HEADS: int(heads[-1]),
        INNER: widths[0],
        _DOUBLED: widths[-1] != widths[0],
    }


def _respell(config: Json) -> Json:
    local = {"rope_type": "default", "rope_theta": config.pop("rope_local_base_freq")}
    scaling = config.pop("rope_scaling") or {"rope_type": "default"}
    config["rope_parameters"] = {
        LOCAL: local,
        GLOBAL: scaling | {"rope_theta": config.pop("rope_theta")},
    }
    if config[_GLOBAL_HEADS] != config[_HEADS] and not config[_K_IS_V]:
        own = {HEAD_SIZE: config[_GLOBAL_SIZE], _HEADS: config[_GLOBAL_HEADS]}
        numbers = (n for n, kind in enumerate(config["layer_types"]) if kind == GLOBAL)
        config["per_layer_config"] = {str(number): own for number in numbers}
    return config | {"vocab_size_per_layer_input": config[VOCABULARY]}


def _implied(settings: Json, names: set[str]) -> Json:
    first = settings["layer_types"].index(GLOBAL)
    return {_K_IS_V: not names & {f"blk.{first}.attn_{role}.weight" for role in ("v", "qkv")}}


_ROPE = {
    LOCAL: {"rope_type": "default", "rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}

FAMILIES = (
    Family(
        name="gemma4",
        model_type="gemma4_text",
        model_class="Gemma4ForCausalLM",
        weights=(
            *(*ENDS, *gemma.NORMS, *MLP),
            *changed(_ATTENTION, "attn_v", when=_has_values, spare=True),
            parameter("layer_scalar", "layer_output_scale.weight", 1),
            *changed(_OWN_INPUTS, when=_has_own_inputs),
            *changed(_ROUTING, when="enable_moe_block"),
            _EXPERTS,
        ),
        settings=(
            *(*SIZES, MLP_SIZE, KEY_HEADS, EPSILON, windows.WINDOW, windows.LOCAL_BASE),
            Setting(_GLOBAL_SIZE, "attention.key_length"),
            Setting(_GLOBAL_SIZE, "attention.value_length"),
            Setting(HEAD_SIZE, "attention.key_length_swa"),
            Setting(HEAD_SIZE, "attention.value_length_swa"),
            Setting(_BORROWING, "attention.shared_kv_layers", least=0),
            Setting(_PER_LAYER, "embedding_length_per_layer_input", least=0),
            *(
                replace(row, optional=True)
                for row in (gemma.FINAL_CAP, *experts.COUNTS, experts.EXPERT_SIZE)
            ),
        ),
        assumed={"hidden_activation": TANH_GELU, "use_bidirectional_attention": (None, "vision")},
        defaults=gemma.GEMMA_DEFAULTS
        | {"max_position_embeddings": 131072, "sliding_window": 512, "rope_parameters": _ROPE}
        | {_GLOBAL_SIZE: 512, _BORROWING: 0, _PER_LAYER: 256},
        gguf_defaults={_BORROWING: 0, "rope_local_base_freq": 1e4},
        spellings={"num_experts_per_tok": "top_k_experts"},
        traits=(
            Trait(
                _derive, _differences, write=_write, read=_read, infer=_implied, respell=_respell
            ),
        ),
        of_layer=_of_layer,
        layer_types=_layer_types,
        scalings=("proportional",),
        rotated=_GLOBAL_SIZE,
    ),
)
