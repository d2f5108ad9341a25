"""Mixtures of experts, as they are published and as transformers holds them."""

from collections.abc import Iterator

import numpy as np

from afinar.architectures.families.common import (
    MLP,
    WIDTH,
    Weights,
    changed,
    gated_mlp,
    layer,
    parameter,
    part,
    twice,
)
from afinar.architectures.family import LAYER, OneOf, Part, Setting, Storage, Trait, Weight
from afinar.architectures.metadata import Metadata, scalar
from afinar.checkpoint import Json
from afinar.errors import InputError

EXPERTS, EXPERT_WIDTH = "num_experts", "moe_intermediate_size"
COUNTS = (Setting(EXPERTS, "expert_count"), Setting("num_experts_per_tok", "expert_used_count"))
EXPERT_SIZE = Setting(EXPERT_WIDTH, "expert_feed_forward_length")
LOCAL_EXPERTS = {EXPERTS: "num_local_experts"}
"""A spelling."""
DOWN = "ffn_down_exps.weight"


def router(module: str) -> Weight:
    return layer(module, "ffn_gate_inp", EXPERTS, WIDTH, storage=Storage.FLOAT32)


def gate_then_up(width: str, suffix: str = "_exps") -> tuple[Part, ...]:
    return part(f"ffn_gate{suffix}", width), part(f"ffn_up{suffix}", width)


def separate(
    module: str, width: str, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> Weights:
    gate, up, down = (f"{module}.{{expert}}.{name}" for name in names)
    return (
        layer(gate, "ffn_gate_exps", width, WIDTH),
        layer(up, "ffn_up_exps", width, WIDTH),
        layer(down, "ffn_down_exps", WIDTH, width),
    )


def fused(
    module: str, width: str, names: tuple[str, ...] = ("gate_up_proj", "down_proj")
) -> Weights:
    gate_up, down = (f"{module}.{name}" for name in names)
    return (
        parameter(gate_up, gate_then_up(width), EXPERTS, twice(width), WIDTH),
        parameter(down, DOWN, EXPERTS, WIDTH, width),
    )


ROUTER = router("mlp.gate")
ROUTED = OneOf((separate("mlp.experts", EXPERT_WIDTH), fused("mlp.experts", EXPERT_WIDTH)))


# DeepSeek V3's mixture, which GLM took over: dense layers first, then sigmoid routing with a
# bias that balances the load, beside experts that see every token.

_LEADING, _GATING, _SIGMOID = "first_k_dense_replace", "expert_gating_func", 2


def _is_sparse(settings: Json) -> bool:
    return bool(settings[LAYER] >= settings[_LEADING])


def _shared_width(settings: Json) -> int:
    return int(settings[EXPERT_WIDTH] * settings["n_shared_experts"])


_SPARSE = (
    ROUTER,
    parameter("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", EXPERTS),
    *gated_mlp("mlp.shared_experts", _shared_width, "_shexp"),
)
BALANCED: tuple[Weight | OneOf, ...] = (
    *changed(MLP, when=lambda settings: not _is_sparse(settings)),
    *changed(_SPARSE, when=_is_sparse),
    OneOf(tuple(changed(choice, when=_is_sparse) for choice in ROUTED.choices)),
)
BALANCED_SETTINGS = (
    *COUNTS,
    EXPERT_SIZE,
    Setting(_LEADING, "leading_dense_block_count", least=0),
    Setting("n_shared_experts", "expert_shared_count"),
    Setting("routed_scaling_factor", "expert_weights_scale", np.float32),
    Setting("norm_topk_prob", "expert_weights_norm", np.bool_),
    Setting("n_group", "expert_group_count"),
    Setting("topk_group", "expert_group_used_count"),
)
BALANCED_GGUF_DEFAULTS = {_LEADING: 0, "routed_scaling_factor": 1.0, "norm_topk_prob": False}
BALANCED_GGUF_DEFAULTS |= {"n_group": 1, "topk_group": 1}
BALANCED_SPELLINGS = {EXPERTS: "n_routed_experts"}


def sigmoid_routing(is_default: bool) -> Trait:
    """`is_default` is whether llama.cpp routes so when a file does not say."""

    def read(metadata: Metadata) -> Json:
        if (scalar(metadata, _GATING, int) or _SIGMOID * is_default) != _SIGMOID:
            raise InputError("its experts are not routed by a sigmoid, as transformers' are.")
        return {"num_nextn_predict_layers": 0}

    def differences(settings: Json) -> Iterator[str]:
        if settings.get("scoring_func", "sigmoid") != "sigmoid":
            yield f"scoring_func is {settings['scoring_func']}, and the file would say sigmoid"
        if (groups := settings["n_group"]) > 1 and settings["topk_group"] >= groups:
            yield f"topk_group is {settings['topk_group']}, and llama.cpp needs fewer than {groups}"

    return Trait(
        differences=differences, write=lambda settings: {_GATING: np.uint32(_SIGMOID)}, read=read
    )
