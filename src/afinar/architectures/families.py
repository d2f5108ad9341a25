"""The model families that can be written to GGUF and read from it: a row each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from afinar.checkpoint import Json
from afinar.errors import InputError


class Layout(Enum):
    """How llama.cpp's copy of a tensor differs from transformers'."""

    SAME = auto()
    INTERLEAVED = auto()
    """Within each head of size d, rows 2j and 2j + 1 are transformers' rows j and j + d/2."""
    TRANSPOSED = auto()
    PLUS_ONE = auto()


@dataclass(frozen=True)
class Module:
    """A weight and perhaps a bias. In the names, {} stands for the layer's number."""

    name: str
    gguf_name: str
    axes: tuple[str, ...]
    """The weight's shape in GGUF's orientation, as keys of `settings.dimensions`."""
    bias: bool | str = False
    """Whether it has one, or the config key that says."""
    layout: Layout = Layout.SAME


@dataclass(frozen=True)
class Setting:
    """One value that a config and a GGUF file both hold."""

    config_key: str
    gguf_key: str
    stored_as: Callable[[Any], Any] = np.uint32
    optional: bool = False
    """Whether None is a value, stored by leaving the key out."""


@dataclass(frozen=True)
class Family:
    name: str
    """GGUF's `general.architecture`."""
    model_type: str
    model_class: str
    modules: tuple[Module, ...]
    settings: tuple[Setting, ...]
    assumed: Mapping[str, tuple[Any, ...]]
    """Config values that llama.cpp has built in, each with its other spellings."""
    defaults: Json = field(default_factory=dict)
    """What transformers takes for a key that a config omits."""
    gguf_defaults: Json = field(default_factory=dict)
    """What llama.cpp takes, by config key, for a setting that a file omits."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The family's own config keys, for those that it does not share with Llama."""
    scalings: tuple[str, ...] = ("linear", "yarn")
    """The rotary scalings that llama.cpp applies to it. Empty if it has no rotary embedding."""
    global_every: int | None = None
    """One layer in so many sees the whole context. None if llama.cpp has no window for it."""
    depth_of_27b: int | None = None
    """llama.cpp takes a Gemma of this depth for the 27B, which scales attention differently."""
    free_head_size: bool = True
    """Whether the heads' sizes may add up to other than the model's width."""
    may_untie: bool = True


def _changed(modules: tuple[Module, ...], *names: str, **changes: Any) -> tuple[Module, ...]:
    """`modules`, with changes to those whose GGUF names end in one of `names`."""
    return tuple(replace(m, **changes) if m.gguf_name.endswith(names) else m for m in modules)


def _layer(name: str, gguf_name: str, *axes: str) -> Module:
    return Module(f"model.layers.{{}}.{name}", f"blk.{{}}.{gguf_name}", axes)


def _gpt2_layer(name: str, gguf_name: str, *axes: str) -> Module:
    layout = Layout.TRANSPOSED if len(axes) == 2 else Layout.SAME
    return Module(f"transformer.h.{{}}.{name}", f"blk.{{}}.{gguf_name}", axes, True, layout)


_HEAD = Module("lm_head", "output", ("vocabulary", "width"))
_COMMON = (
    Module("model.embed_tokens", "token_embd", ("vocabulary", "width")),
    _layer("input_layernorm", "attn_norm", "width"),
    _layer("self_attn.o_proj", "attn_output", "width", "queries"),
    _layer("mlp.down_proj", "ffn_down", "width", "inner"),
    Module("model.norm", "output_norm", ("width",)),
    _HEAD,
)
_SEPARATE = (
    _layer("self_attn.q_proj", "attn_q", "queries", "width"),
    _layer("self_attn.k_proj", "attn_k", "keys", "width"),
    _layer("self_attn.v_proj", "attn_v", "keys", "width"),
    _layer("mlp.gate_proj", "ffn_gate", "inner", "width"),
    _layer("mlp.up_proj", "ffn_up", "inner", "width"),
)
_FUSED = (
    _layer("self_attn.qkv_proj", "attn_qkv", "queries_keys_values", "width"),
    _layer("mlp.gate_up_proj", "ffn_up", "gate_and_inner", "width"),
)
_MLP_NORM = _layer("post_attention_layernorm", "ffn_norm", "width")
_HEAD_NORMS = (
    _layer("self_attn.q_norm", "attn_q_norm", "head"),
    _layer("self_attn.k_norm", "attn_k_norm", "head"),
)
_DECODER = (*_COMMON, *_SEPARATE, _MLP_NORM)
_MISTRAL = _changed(_DECODER, "attn_q", "attn_k", layout=Layout.INTERLEAVED)
_LLAMA = _changed(
    _changed(_MISTRAL, "attn_q", "attn_k", "attn_v", "attn_output", bias="attention_bias"),
    *("ffn_gate", "ffn_up", "ffn_down"),
    bias="mlp_bias",
)
_GEMMA = (
    *_COMMON,
    *_SEPARATE,
    _layer("post_attention_layernorm", "post_attention_norm", "width"),
    _layer("pre_feedforward_layernorm", "ffn_norm", "width"),
    _layer("post_feedforward_layernorm", "post_ffw_norm", "width"),
)
_GPT2 = (
    Module("transformer.wte", "token_embd", ("vocabulary", "width")),
    Module("transformer.wpe", "position_embd", ("positions", "width")),
    _gpt2_layer("ln_1", "attn_norm", "width"),
    _gpt2_layer("attn.c_attn", "attn_qkv", "queries_keys_values", "width"),
    _gpt2_layer("attn.c_proj", "attn_output", "width", "queries"),
    _gpt2_layer("ln_2", "ffn_norm", "width"),
    _gpt2_layer("mlp.c_fc", "ffn_up", "inner", "width"),
    _gpt2_layer("mlp.c_proj", "ffn_down", "width", "inner"),
    Module("transformer.ln_f", "output_norm", ("width",), bias=True),
    _HEAD,
)

_SIZES = (
    Setting("num_hidden_layers", "block_count"),
    Setting("max_position_embeddings", "context_length"),
    Setting("hidden_size", "embedding_length"),
    Setting("intermediate_size", "feed_forward_length"),
    Setting("num_attention_heads", "attention.head_count"),
)
_SETTINGS = (
    *_SIZES,
    Setting("num_key_value_heads", "attention.head_count_kv"),
    Setting("head_dim", "attention.key_length"),
    Setting("head_dim", "attention.value_length"),
    Setting("rms_norm_eps", "attention.layer_norm_rms_epsilon", np.float32),
)
_WINDOW = Setting("sliding_window", "attention.sliding_window", optional=True)
_FINAL_CAP = Setting("final_logit_softcapping", "final_logit_softcapping", np.float32)
_ATTENTION_CAP = Setting("attn_logit_softcapping", "attn_logit_softcapping", np.float32)

_SILU = {"hidden_act": ("silu", "swish")}
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_GEMMA_ASSUMED = {"hidden_activation": _TANH_GELU, "use_bidirectional_attention": (False,)}
_DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_GEMMA_DEFAULTS = {
    **_DEFAULTS,
    "tie_word_embeddings": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_ALL_SCALINGS = ("linear", "yarn", "llama3", "longrope")

FAMILIES = (
    Family(
        name="llama",
        model_type="llama",
        model_class="LlamaForCausalLM",
        modules=_LLAMA,
        settings=_SETTINGS,
        assumed=_SILU,
        defaults=_DEFAULTS | {"max_position_embeddings": 2048},
        scalings=_ALL_SCALINGS,
    ),
    Family(
        name="llama",
        model_type="mistral",
        model_class="MistralForCausalLM",
        modules=_MISTRAL,
        settings=(*_SETTINGS, _WINDOW),
        assumed=_SILU,
        defaults=_DEFAULTS | {"num_key_value_heads": 8, "sliding_window": 4096},
        scalings=_ALL_SCALINGS,
    ),
    Family(
        name="qwen2",
        model_type="qwen2",
        model_class="Qwen2ForCausalLM",
        modules=_changed(_DECODER, "attn_q", "attn_k", "attn_v", bias=True),
        settings=_SETTINGS,
        assumed=_SILU | {"use_sliding_window": (False,)},
        defaults=_DEFAULTS,
        free_head_size=False,
    ),
    Family(
        name="qwen3",
        model_type="qwen3",
        model_class="Qwen3ForCausalLM",
        modules=(*_DECODER, *_HEAD_NORMS),
        settings=_SETTINGS,
        assumed=_SILU | {"use_sliding_window": (False,)},
        defaults=_DEFAULTS | {"head_dim": 128},
    ),
    Family(
        name="gemma2",
        model_type="gemma2",
        model_class="Gemma2ForCausalLM",
        modules=_changed(_GEMMA, "norm", layout=Layout.PLUS_ONE),
        settings=(*_SETTINGS, replace(_WINDOW, optional=False), _ATTENTION_CAP, _FINAL_CAP),
        assumed=_GEMMA_ASSUMED,
        defaults=_GEMMA_DEFAULTS | _GEMMA2_CAPS | {"max_position_embeddings": 8192},
        gguf_defaults=_GEMMA2_CAPS | {"sliding_window": 4096},
        scalings=("linear",),
        global_every=2,
        depth_of_27b=46,
        may_untie=False,
    ),
    Family(
        name="gemma3",
        model_type="gemma3_text",
        model_class="Gemma3ForCausalLM",
        modules=_changed((*_GEMMA, *_HEAD_NORMS), "norm", layout=Layout.PLUS_ONE),
        settings=(
            *_SETTINGS,
            _WINDOW,
            replace(_FINAL_CAP, optional=True),
            Setting("rope_local_base_freq", "rope.freq_base_swa", np.float32),
        ),
        assumed=_GEMMA_ASSUMED | {"attn_logit_softcapping": (None,)},
        defaults=_GEMMA_DEFAULTS
        | {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        gguf_defaults={"rope_local_base_freq": 1e4},
        scalings=("linear",),
        global_every=6,
        depth_of_27b=62,
    ),
    Family(
        name="phi3",
        model_type="phi3",
        model_class="Phi3ForCausalLM",
        modules=(*_COMMON, *_FUSED, _MLP_NORM),
        settings=(*_SETTINGS, _WINDOW),
        assumed=_SILU,
        defaults=_DEFAULTS
        | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0}
        | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        scalings=("longrope",),
        free_head_size=False,
    ),
    Family(
        name="gpt2",
        model_type="gpt2",
        model_class="GPT2LMHeadModel",
        modules=_GPT2,
        settings=(
            *_SIZES,
            Setting("layer_norm_epsilon", "attention.layer_norm_epsilon", np.float32),
        ),
        assumed={
            "activation_function": ("gelu_new", *_TANH_GELU),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        },
        defaults={"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        spellings={
            "num_hidden_layers": "n_layer",
            "max_position_embeddings": "n_positions",
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_attention_heads": "n_head",
        },
        scalings=(),
        free_head_size=False,
    ),
)


def language_config(config: Json) -> Json:
    """The config of the language model, which Gemma 3's keeps beside that of a vision tower."""
    if config.get("model_type") == "gemma3" and isinstance(text := config.get("text_config"), dict):
        return {**text, "model_type": "gemma3_text"}
    return config


def family_of(config: Json) -> Family:
    if not config:
        raise InputError("A GGUF file needs the model's config.json, and this model has none.")
    for family in FAMILIES:
        if language_config(config).get("model_type") == family.model_type:
            return family
    raise InputError(
        f"Models of type '{config.get('model_type')}' cannot be written as GGUF. "
        f"These can: {', '.join(family.model_type for family in FAMILIES)}."
    )


def family_named(name: str) -> Family:
    """The first of the families that GGUF files under this architecture."""
    for family in FAMILIES:
        if family.name == name:
            return family
    known = ", ".join(dict.fromkeys(family.name for family in FAMILIES))
    raise InputError(f"GGUF architecture '{name}' cannot be read. These can: {known}.")
