"""OLMo 2 and 3, which normalise what a block puts out, and not what it takes in."""

from collections.abc import Iterator
from dataclasses import replace

from afinar.architectures.families import windows
from afinar.architectures.families.common import (
    ATTENTION,
    DEFAULTS,
    ENDS,
    HEADS_FILL_THE_WIDTH,
    MLP,
    POST_ATTENTION_NORM,
    POST_MLP_NORM,
    SETTINGS,
    SILU,
    keys,
    layer,
    queries,
)
from afinar.architectures.family import GLOBAL, LOCAL, Family, Head, Trait
from afinar.checkpoint import Json

_OLMO2 = Family(
    name="olmo2",
    model_type="olmo2",
    model_class="Olmo2ForCausalLM",
    weights=(
        *(*ENDS, *ATTENTION, POST_ATTENTION_NORM, *MLP, POST_MLP_NORM),
        layer("self_attn.q_norm", "attn_q_norm", queries),
        layer("self_attn.k_norm", "attn_k_norm", keys),
    ),
    settings=SETTINGS,
    assumed=SILU,
    defaults=DEFAULTS | {"rms_norm_eps": 1e-5},
    traits=(HEADS_FILL_THE_WIDTH,),
    head=Head.REQUIRED,
)


def _two_bases(settings: Json) -> Iterator[str]:
    base = settings["rope_parameters"]["rope_theta"]
    if (local := settings.get("rope_local_base_freq", base)) != base:
        yield f"the windowed layers' rope_theta is {local}, and llama.cpp gives all layers {base}"


def _scaled_if_global(config: Json) -> Json:
    plain = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    scaling = config.pop("rope_scaling") or {}
    return config | {"rope_parameters": {LOCAL: plain, GLOBAL: plain | scaling}}


FAMILIES = (
    _OLMO2,
    replace(
        _OLMO2,
        model_type="olmo3",
        model_class="Olmo3ForCausalLM",
        settings=(*SETTINGS, windows.WINDOW),
        defaults=_OLMO2.defaults | {"sliding_window": 4096, "rope_theta": 5e5},
        traits=(
            HEADS_FILL_THE_WIDTH,
            windows.periodic(4),
            Trait(differences=_two_bases, respell=_scaled_if_global),
        ),
        layer_types=windows.rule(4),
        gguf_marker=windows.WINDOW.gguf_key,
    ),
)
