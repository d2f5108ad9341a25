"""Phi-3, whose projections stay fused."""

from afinar.architectures.families import windows
from afinar.architectures.families.common import (
    ATTENTION_NORM,
    ATTENTION_OUTPUT,
    DEFAULTS,
    ENDS,
    FUSED_MLP,
    HEADS_FILL_THE_WIDTH,
    MLP_NORM,
    SETTINGS,
    SILU,
    WIDTH,
    layer,
    queries_keys_values,
)
from afinar.architectures.family import Family

_QKV = layer("self_attn.qkv_proj", "attn_qkv", queries_keys_values, WIDTH)

FAMILIES = (
    Family(
        name="phi3",
        model_type="phi3",
        model_class="Phi3ForCausalLM",
        weights=(*ENDS, ATTENTION_NORM, _QKV, ATTENTION_OUTPUT, MLP_NORM, *FUSED_MLP),
        settings=(*SETTINGS, windows.OPTIONAL_WINDOW),
        assumed=SILU,
        defaults=DEFAULTS
        | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0}
        | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        traits=(HEADS_FILL_THE_WIDTH, windows.IGNORED),
        scalings=("longrope",),
    ),
)
