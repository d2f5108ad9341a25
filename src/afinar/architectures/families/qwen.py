"""Qwen2 and Qwen3, their mixtures of experts, and the text of Qwen3-VL."""

from dataclasses import replace

import numpy as np

from afinar.architectures.families import experts
from afinar.architectures.families.common import (
    DEFAULTS,
    HEAD_NORMS,
    HEADS_FILL_THE_WIDTH,
    MLP,
    QKV,
    SETTINGS,
    SILU,
    TRUNK,
    WIDTH,
    changed,
    gated_mlp,
    layer,
)
from afinar.architectures.family import Family, Head, OneOf, Setting, Trait
from afinar.architectures.layouts import TRANSPOSED, squeezed
from afinar.architectures.metadata import Metadata, plain
from afinar.checkpoint import Json
from afinar.checkpoint.side_files import rope_parameters

_SHARED_WIDTH = "shared_expert_intermediate_size"
SHARED_SIZE = Setting(_SHARED_WIDTH, "expert_shared_feed_forward_length")
SHARED_EXPERT = (
    *gated_mlp("mlp.shared_expert", _SHARED_WIDTH, "_shexp"),
    layer("mlp.shared_expert_gate", "ffn_gate_inp_shexp", 1, WIDTH, layouts=(squeezed(0),)),
)

_ASSUMED = SILU | {"use_sliding_window": (False,)}
_ALL_SPARSE = _ASSUMED | {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
_MOE_SETTINGS = (*SETTINGS, *experts.COUNTS, experts.EXPERT_SIZE)
_MOE_DEFAULTS = DEFAULTS | {"norm_topk_prob": False}

_QWEN3 = Family(
    name="qwen3",
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    weights=(*TRUNK, *HEAD_NORMS, *MLP),
    settings=SETTINGS,
    assumed=_ASSUMED,
    defaults=DEFAULTS | {"head_dim": 128},
)
_QWEN3_MOE = Family(
    name="qwen3moe",
    model_type="qwen3_moe",
    model_class="Qwen3MoeForCausalLM",
    weights=(*TRUNK, *HEAD_NORMS, experts.ROUTER, experts.ROUTED),
    settings=_MOE_SETTINGS,
    assumed=_ALL_SPARSE | {"norm_topk_prob": (True,)},
    defaults=_MOE_DEFAULTS | {"num_key_value_heads": 4},
    spellings=experts.LOCAL_EXPERTS,
)


# On text, Qwen3-VL's three kinds of position are equal, and it is Qwen3. So a file is read as
# Qwen3, with the two settings that llama.cpp needs to join it to a vision tower again.

SECTIONS, GGUF_SECTIONS = "mrope_section", "rope.dimension_sections"
_DEEPSTACK = Setting("num_deepstack_layers", "n_deepstack_layers", least=0)
_TEXT_OF_VL = {"qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}


def without_vision(text: Json, vision: object) -> Json:
    """The config of Qwen3-VL's text as one of Qwen3's. Any other stays as it is."""
    if not (kind := _TEXT_OF_VL.get(str(text.get("model_type")))):
        return text
    levels = vision.get("deepstack_visual_indexes") if isinstance(vision, dict) else None
    return (
        {"rope_theta": 5e5}
        | text
        | {"model_type": kind, "norm_topk_prob": True}
        | {SECTIONS: rope_parameters(text).get(SECTIONS) or [24, 20, 20]}
        | {_DEEPSTACK.config_key: len(levels) if isinstance(levels, list) else 3}
    )


def sections(rotated: int) -> Metadata:
    """How many pairs of these values turn by time, by height and by width, which take turns.

    A config's counts may end the turns early. transformers then gives the remaining pairs to time,
    and llama.cpp would not rotate them, so the turns go on to the end. On text that is exact.
    """
    counts = [len(range(start, rotated // 2, 3)) for start in range(3)]
    return {GGUF_SECTIONS: np.array([*counts, 0], np.int32)}


_VL_SECTIONS = Trait(
    write=lambda settings: sections(settings["head_dim"]),
    read=lambda metadata: {SECTIONS: plain(metadata[GGUF_SECTIONS])[:3]},
)
_TRANSPOSED_EXPERTS = tuple(
    replace(weight, axes=(weight.axes[0], *weight.axes[:0:-1]), layouts=(TRANSPOSED,))
    for weight in experts.ROUTED.choices[1]
)


def _seeing(family: Family, name: str) -> Family:
    either_way = OneOf((*experts.ROUTED.choices, _TRANSPOSED_EXPERTS))
    return replace(
        family,
        name=name,
        weights=tuple(either_way if row is experts.ROUTED else row for row in family.weights),
        settings=(*family.settings, _DEEPSTACK),
        gguf_defaults={_DEEPSTACK.config_key: 0},
        traits=(_VL_SECTIONS,),
        config_marker=SECTIONS,
    )


FAMILIES = (
    Family(
        name="qwen2",
        model_type="qwen2",
        model_class="Qwen2ForCausalLM",
        weights=(*changed(TRUNK, *QKV, bias=True), *MLP),
        settings=SETTINGS,
        assumed=_ASSUMED,
        defaults=DEFAULTS,
        traits=(HEADS_FILL_THE_WIDTH,),
    ),
    _QWEN3,
    Family(
        name="qwen2moe",
        model_type="qwen2_moe",
        model_class="Qwen2MoeForCausalLM",
        weights=(
            *changed(TRUNK, *QKV, bias="qkv_bias"),
            experts.ROUTER,
            experts.ROUTED,
            *SHARED_EXPERT,
        ),
        settings=(*_MOE_SETTINGS, SHARED_SIZE),
        assumed=_ALL_SPARSE | {"norm_topk_prob": (False,)},
        defaults=_MOE_DEFAULTS | {"qkv_bias": True},
        traits=(HEADS_FILL_THE_WIDTH,),
        head=Head.REQUIRED,
    ),
    _QWEN3_MOE,
    _seeing(_QWEN3, "qwen3vl"),
    _seeing(_QWEN3_MOE, "qwen3vlmoe"),
)
