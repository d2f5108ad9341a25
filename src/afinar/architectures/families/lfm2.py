"""LFM2: gated short convolutions, with attention in a few layers."""

import numpy as np

from afinar.architectures.families.common import (
    ATTENTION,
    DEFAULTS,
    EMBEDDING,
    HEAD,
    HEAD_SIZE,
    HEADS_FILL_THE_WIDTH,
    INNER,
    KEY_HEADS,
    SETTINGS,
    WIDTH,
    attends_globally,
    changed,
    layer,
    outer,
)
from afinar.architectures.family import GLOBAL, Family, Setting, Storage, Trait
from afinar.architectures.layouts import squeezed
from afinar.architectures.metadata import Metadata, scalar
from afinar.checkpoint import Json

_KERNEL, _ADJUSTS, _CONVOLUTION = "conv_L_cache", "block_auto_adjust_ff_dim", "conv"

_ATTENDING = (
    *ATTENTION[:-1],
    layer("self_attn.out_proj", "attn_output", WIDTH, WIDTH),
    layer("self_attn.q_layernorm", "attn_q_norm", HEAD_SIZE),
    layer("self_attn.k_layernorm", "attn_k_norm", HEAD_SIZE),
)
_CONVOLVING = (
    layer("conv.in_proj", "shortconv.in_proj", lambda settings: 3 * settings[WIDTH], WIDTH),
    layer(
        *("conv.conv", "shortconv.conv", WIDTH, 1, _KERNEL),
        layouts=(squeezed(1),),
        storage=Storage.FLOAT32,
    ),
    layer("conv.out_proj", "shortconv.out_proj", WIDTH, WIDTH),
)


def _layer_types(settings: Json) -> list[str]:
    layers, listed = range(settings["num_hidden_layers"]), settings.get("full_attn_idxs")
    return [GLOBAL if listed is None or number in listed else _CONVOLUTION for number in layers]


def _true_width(settings: Json) -> Json:
    """The MLP is narrower than its config says."""
    width = int(settings.get("block_ff_dim") or settings[INNER])
    if settings[_ADJUSTS]:
        width = 2 * width // 3
        if (multiplier := settings["block_ffn_dim_multiplier"]) is not None:
            width = int(multiplier * width)
            width += -width % settings["block_multiple_of"]
    return {INNER: width}


def _write(settings: Json) -> Metadata:
    """A convolution is a layer with no key heads."""
    heads = [settings[KEY_HEADS.config_key] * (kind == GLOBAL) for kind in settings["layer_types"]]
    return {KEY_HEADS.gguf_key: np.array(heads, np.int32)}


def _read(metadata: Metadata) -> Json:
    depth = scalar(metadata, "block_count", int)
    heads = np.broadcast_to(metadata[KEY_HEADS.gguf_key], depth).tolist()
    if scalar(metadata, "attention.sliding_window", int):
        raise ValueError("transformers' LFM2 has no sliding window")
    return {
        "layer_types": [GLOBAL if count else _CONVOLUTION for count in heads],
        KEY_HEADS.config_key: max(heads) or 1,
        _ADJUSTS: False,
    }


FAMILIES = (
    Family(
        name="lfm2",
        model_type="lfm2",
        model_class="Lfm2ForCausalLM",
        weights=(
            *(EMBEDDING, outer("model.embedding_norm", "token_embd_norm", WIDTH), HEAD),
            layer("operator_norm", "attn_norm", WIDTH),
            *changed(_ATTENDING, when=attends_globally),
            *changed(_CONVOLVING, when=lambda settings: not attends_globally(settings)),
            layer("ffn_norm", "ffn_norm", WIDTH),
            layer("feed_forward.w1", "ffn_gate", INNER, WIDTH),
            layer("feed_forward.w3", "ffn_up", INNER, WIDTH),
            layer("feed_forward.w2", "ffn_down", WIDTH, INNER),
        ),
        settings=(*SETTINGS, Setting(_KERNEL, "shortconv.l_cache")),
        assumed={"conv_bias": (False,)},
        defaults=DEFAULTS
        | {"tie_word_embeddings": True, "rms_norm_eps": 1e-5, "rope_theta": 1e6, INNER: 12288}
        | {_KERNEL: 3, _ADJUSTS: True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
        spellings={"rms_norm_eps": "norm_eps"},
        traits=(HEADS_FILL_THE_WIDTH, Trait(_true_width, write=_write, read=_read)),
        layer_types=_layer_types,
    ),
)
