"""GLM-4, and GLM-4.5's mixture of experts. Both rotate half of each head."""

from afinar.architectures.families import experts
from afinar.architectures.families.common import (
    ATTENTION,
    ATTENTION_NORM,
    DEFAULTS,
    ENDS,
    FUSED_MLP,
    HEAD_NORMS,
    MLP_NORM,
    POST_ATTENTION_NORM,
    QKV,
    SETTINGS,
    SILU,
    WIDTH,
    changed,
    layer,
)
from afinar.architectures.family import Family

_TRUNK = (*ENDS, ATTENTION_NORM, *changed(ATTENTION, *QKV, bias="attention_bias"))
_DEFAULTS = DEFAULTS | {"partial_rotary_factor": 0.5}

FAMILIES = (
    Family(
        name="glm4",
        model_type="glm4",
        model_class="Glm4ForCausalLM",
        weights=(
            *(*_TRUNK, MLP_NORM, *FUSED_MLP),
            layer("post_self_attn_layernorm", "post_attention_norm", WIDTH),
            layer("post_mlp_layernorm", "post_ffw_norm", WIDTH),
        ),
        settings=SETTINGS,
        assumed=SILU,
        defaults=_DEFAULTS
        | {"rms_norm_eps": 1.5625e-7, "head_dim": 128, "num_key_value_heads": 2}
        | {"attention_bias": True},
    ),
    Family(
        name="glm4moe",
        model_type="glm4_moe",
        model_class="Glm4MoeForCausalLM",
        weights=(
            *(*_TRUNK, POST_ATTENTION_NORM, *experts.BALANCED),
            *changed(HEAD_NORMS, when="use_qk_norm"),
        ),
        settings=(*SETTINGS, *experts.BALANCED_SETTINGS),
        assumed=SILU,
        defaults=_DEFAULTS
        | experts.BALANCED_GGUF_DEFAULTS
        | {"rms_norm_eps": 1e-5, "norm_topk_prob": True, "num_nextn_predict_layers": 1}
        | {"first_k_dense_replace": 1, "n_shared_experts": 1},
        gguf_defaults=experts.BALANCED_GGUF_DEFAULTS,
        spellings=experts.BALANCED_SPELLINGS,
        traits=(experts.sigmoid_routing(is_default=True),),
    ),
)
