"""Granite and its mixtures of experts: Llama with four multipliers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from afinar.architectures.families import experts, llama
from afinar.architectures.families.common import (
    DEFAULTS,
    INNER,
    MLP_SIZE,
    SETTINGS,
    SILU,
    WIDTH,
    Weights,
    layer,
    twice,
)
from afinar.architectures.family import GLOBAL, Family, OneOf, Setting, Trait
from afinar.checkpoint import Json

_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_SHARED_WIDTH = "shared_intermediate_size"
_SHARED_SIZE = Setting(_SHARED_WIDTH, "expert_shared_feed_forward_length")
_MODULE = "block_sparse_moe"
_MIXTURE = OneOf(
    (
        (
            experts.router(f"{_MODULE}.router.layer"),
            *experts.fused(_MODULE, INNER, ("input_linear.weight", "output_linear.weight")),
        ),
        (experts.router(f"{_MODULE}.router"), *experts.fused(f"{_MODULE}.experts", INNER)),
    )
)


def _shared_mlp(suffix: str) -> Weights:
    gate_up = experts.gate_then_up(_SHARED_WIDTH, suffix)
    return (
        layer("shared_mlp.input_linear", gate_up, twice(_SHARED_WIDTH), WIDTH),
        layer("shared_mlp.output_linear", f"ffn_down{suffix}", WIDTH, _SHARED_WIDTH),
    )


def _usual_scale(config: Json) -> Json:
    """To llama.cpp, a multiplier of 0 means the usual one."""
    usual = dict.fromkeys(_MULTIPLIERS, 1.0) | {"attention_multiplier": config["head_dim"] ** -0.5}
    return config | {key: config[key] or value for key, value in usual.items()}


def _zeros(settings: Json) -> Iterator[str]:
    return (f"{key} is 0, which llama.cpp ignores" for key in _MULTIPLIERS if not settings[key])


def _more_than_attention(settings: Json) -> Iterator[str]:
    if set(settings.get("layer_types") or ["mamba"]) - {"attention", GLOBAL}:
        yield "layer_types has Mamba layers, which afinar does not write"
    if settings.get("position_embedding_type") != "rope":
        yield "position_embedding_type is not rope"


_DENSE = Family(
    name="granite",
    model_type="granite",
    model_class="GraniteForCausalLM",
    weights=(*llama.BIASED_TRUNK, *llama.BIASED_MLP),
    settings=(*SETTINGS, *(Setting(key, own, np.float32) for key, own in _MULTIPLIERS.items())),
    assumed=SILU,
    defaults=DEFAULTS | dict.fromkeys(_MULTIPLIERS, 1.0),
    gguf_defaults=dict.fromkeys(_MULTIPLIERS, 0.0),
    traits=(Trait(differences=_zeros, respell=_usual_scale),),
)
_SPARSE = replace(
    _DENSE,
    name="granitemoe",
    model_type="granitemoe",
    model_class="GraniteMoeForCausalLM",
    weights=(*llama.BIASED_TRUNK, _MIXTURE),
    settings=(*_DENSE.settings, *experts.COUNTS),
    spellings=experts.LOCAL_EXPERTS,
)
_SHARED = replace(
    _SPARSE,
    model_type="granitemoeshared",
    model_class="GraniteMoeSharedForCausalLM",
    weights=(*_SPARSE.weights, *_shared_mlp("_shexp")),
    settings=(*_SPARSE.settings, _SHARED_SIZE),
    gguf_marker=_SHARED_SIZE.gguf_key,
)

# Granite 4's class also serves for models with attention alone, which are read back as the above.
_HYBRID = replace(
    _SHARED,
    model_type="granitemoehybrid",
    model_class="GraniteMoeHybridForCausalLM",
    traits=(*_DENSE.traits, Trait(differences=_more_than_attention)),
    gguf_marker=None,
)

FAMILIES = (
    _DENSE,
    _SPARSE,
    _SHARED,
    replace(
        _HYBRID,
        name="granite",
        weights=(*llama.BIASED_TRUNK, *_shared_mlp("")),
        settings=tuple(
            replace(row, config_key=_SHARED_WIDTH) if row is MLP_SIZE else row
            for row in _DENSE.settings
        ),
    ),
    replace(_HYBRID, config_marker="num_local_experts"),
)
