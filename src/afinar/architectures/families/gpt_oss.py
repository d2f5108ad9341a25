"""gpt-oss. Its experts are stored transposed, with the gate's and the up's outputs in turn."""

from collections.abc import Iterator

import numpy as np

from afinar.architectures.families import experts, windows
from afinar.architectures.families.common import (
    ATTENTION,
    ATTENTION_NORM,
    DEFAULTS,
    ENDS,
    INNER,
    POST_ATTENTION_NORM,
    SETTINGS,
    WIDTH,
    changed,
    parameter,
    part,
    twice,
)
from afinar.architectures.families.experts import EXPERTS
from afinar.architectures.family import Family, Head, Part, Storage, Trait
from afinar.architectures.layouts import TRANSPOSED, reshaping, squeezed
from afinar.checkpoint import Json

_AS_COLUMNS = reshaping(lambda shape, settings: (*shape, 1), lambda shape: shape[:-1])
_BIASES = tuple(
    Part(f"blk.{{layer}}.ffn_{role}_exps.bias", 1, (squeezed(2),)) for role in ("gate", "up")
)
_MIXTURE = (
    *changed((experts.router("mlp.router"),), bias=True),
    parameter(
        *("mlp.experts.gate_up_proj", (part("ffn_gate_exps", 1), part("ffn_up_exps", 1))),
        *(EXPERTS, WIDTH, twice(INNER)),
        layouts=(TRANSPOSED,),
    ),
    parameter(
        *("mlp.experts.gate_up_proj_bias", _BIASES, EXPERTS, twice(INNER)),
        layouts=(_AS_COLUMNS,),
        storage=Storage.FLOAT32,
    ),
    parameter("mlp.experts.down_proj", experts.DOWN, EXPERTS, INNER, WIDTH, layouts=(TRANSPOSED,)),
    parameter(
        "mlp.experts.down_proj_bias", "ffn_down_exps.bias", EXPERTS, WIDTH, storage=Storage.FLOAT32
    ),
)
_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


def _rounded_ramp(settings: Json) -> Iterator[str]:
    if settings["rope_parameters"].get("truncate") is False:
        yield (
            "llama.cpp rounds the ends of YaRN's ramp, in every gpt-oss file, and transformers "
            "does not. Their logits differ a little."
        )


FAMILIES = (
    Family(
        name="gpt-oss",
        model_type="gpt_oss",
        model_class="GptOssForCausalLM",
        weights=(
            *(*ENDS, ATTENTION_NORM, POST_ATTENTION_NORM),
            *changed(ATTENTION, bias=True),
            parameter("self_attn.sinks", "attn_sinks.weight", "num_attention_heads"),
            *_MIXTURE,
        ),
        settings=(*SETTINGS, *experts.COUNTS, windows.WINDOW),
        assumed={"swiglu_alpha": (1.702,), "swiglu_limit": (7.0,)},
        defaults=DEFAULTS
        | {"rms_norm_eps": 1e-5, "head_dim": 64, "sliding_window": 128, "num_experts_per_tok": 4}
        | {"rope_theta": 1.5e5, "rope_parameters": _ROPE | {"truncate": False}},
        spellings=experts.LOCAL_EXPERTS,
        traits=(
            windows.periodic(2),
            Trait(
                warnings=_rounded_ramp,
                write=lambda settings: {experts.EXPERT_SIZE.gguf_key: np.uint32(settings[INNER])},
            ),
        ),
        layer_types=windows.rule(2),
        head=Head.REQUIRED,
    ),
)
