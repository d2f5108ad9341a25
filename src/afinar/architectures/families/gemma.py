"""Gemma 2 and 3."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from afinar.architectures.families import windows
from afinar.architectures.families.common import (
    ATTENTION,
    ATTENTION_NORM,
    DEFAULTS,
    ENDS,
    HEAD_NORMS,
    MLP,
    POST_ATTENTION_NORM,
    POST_MLP_NORM,
    SETTINGS,
    TANH_GELU,
    WIDTH,
    changed,
    layer,
)
from afinar.architectures.family import Family, Head, Setting, Trait
from afinar.architectures.layouts import PLUS_ONE
from afinar.checkpoint import Json

NORMS = (
    ATTENTION_NORM,
    POST_ATTENTION_NORM,
    layer("pre_feedforward_layernorm", "ffn_norm", WIDTH),
    POST_MLP_NORM,
)
FINAL_CAP = Setting("final_logit_softcapping", "final_logit_softcapping", np.float32)
GEMMA_DEFAULTS = DEFAULTS | {
    "tie_word_embeddings": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}

_WEIGHTS = (*ENDS, *NORMS, *ATTENTION, *MLP)
_ATTENTION_CAP = Setting("attn_logit_softcapping", "attn_logit_softcapping", np.float32)
_SCALAR, _PERIOD = "query_pre_attn_scalar", "sliding_window_pattern"
_ASSUMED = {"hidden_activation": TANH_GELU, "use_bidirectional_attention": (False,)}
_DEFAULTS = GEMMA_DEFAULTS | {_SCALAR: 256, "sliding_window": 4096}
_GEMMA2_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def _scale_by_depth(depth_of_27b: int) -> Trait:
    """llama.cpp takes a Gemma of this depth for the 27B, which scales attention differently."""

    def inferred(settings: Json) -> int:
        if settings["num_hidden_layers"] == depth_of_27b:
            return int(settings[WIDTH] // settings["num_attention_heads"])
        return int(settings["head_dim"])

    def differences(settings: Json) -> Iterator[str]:
        if settings[_SCALAR] != inferred(settings):
            yield (
                f"{_SCALAR} is {settings[_SCALAR]}, and from {settings['num_hidden_layers']} "
                f"layers llama.cpp infers {inferred(settings)}"
            )

    return Trait(differences=differences, respell=lambda c: c | {_SCALAR: inferred(c)})


FAMILIES = (
    Family(
        name="gemma2",
        model_type="gemma2",
        model_class="Gemma2ForCausalLM",
        weights=changed(_WEIGHTS, "norm", layouts=(PLUS_ONE,)),
        settings=(*SETTINGS, windows.WINDOW, _ATTENTION_CAP, FINAL_CAP),
        assumed=_ASSUMED,
        defaults=_DEFAULTS | _GEMMA2_CAPS | {"max_position_embeddings": 8192},
        gguf_defaults=_GEMMA2_CAPS,
        traits=(windows.periodic(2, usual_window=4096), _scale_by_depth(46)),
        layer_types=windows.rule(2, _PERIOD),
        head=Head.TIED,
        scalings=("linear",),
    ),
    Family(
        name="gemma3",
        model_type="gemma3_text",
        model_class="Gemma3ForCausalLM",
        weights=changed((*_WEIGHTS, *HEAD_NORMS), "norm", layouts=(PLUS_ONE,)),
        settings=(
            *SETTINGS,
            windows.OPTIONAL_WINDOW,
            replace(FINAL_CAP, optional=True),
            windows.LOCAL_BASE,
        ),
        assumed=_ASSUMED | {"attn_logit_softcapping": (None,)},
        defaults=_DEFAULTS
        | {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        gguf_defaults={"rope_local_base_freq": 1e4},
        traits=(windows.periodic(6), _scale_by_depth(62)),
        layer_types=windows.rule(6, _PERIOD),
        scalings=("linear",),
    ),
)
