"""The tiny models of the contract suite: a model type, a kind of tokenizer, and settings.

A name with no comma is its family's plainest example. A setting `vision` makes it multimodal.
"""

import numpy as np

_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8, "num_hidden_layers": 3}
_WINDOWED, _FULL = "sliding_attention", "full_attention"
_LONG_CONTEXT = {"max_position_embeddings": 2048}


def _rope(rope_type, **values):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **values}}


def _longrope(pairs, original):
    factors = {
        "long_factor": np.linspace(1.5, 9, pairs).tolist(),
        "short_factor": np.linspace(1, 2, pairs).tolist(),
    }
    return _LONG_CONTEXT | _rope("longrope", original_max_position_embeddings=original, **factors)


_YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
_PHI3_SHORT = _longrope(3, 1024) | {"original_max_position_embeddings": 1024}
_PHI3_SHORT["rope_parameters"]["partial_rotary_factor"] = 0.75
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 6.0}

_DENSE = {
    "llama": ("llama", "llama-bpe", {}),
    "llama, untied with biases": (
        "llama",
        "smollm",
        {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "head_dim": 12},
    ),
    "llama, linear": ("llama", "spm", _rope("linear", factor=3.0)),
    "llama, llama3": (
        "llama",
        "llama-bpe",
        {"head_dim": 32} | _rope("llama3", original_max_position_embeddings=64, **_LLAMA3),
    ),
    "llama, longrope": ("llama", "dbrx", _longrope(4, 32)),
    "mistral": ("mistral", "spm", {"sliding_window": None, "tie_word_embeddings": False}),
    "mistral, tekken": ("mistral", "tekken", {"head_dim": 16} | _rope("default")),
    "qwen2": ("qwen2", "qwen2", {}),
    "qwen2, yarn": ("qwen2", "qwen2", _rope("yarn", **_YARN)),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 16}),
    "qwen3, yarn with its own gain": (
        "qwen3",
        "qwen2",
        {"head_dim": 16} | _rope("yarn", attention_factor=1.4, **_YARN),
    ),
    "gemma2": (
        "gemma2",
        "gemma",
        _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": ("gemma3_text", "gemma", _GEMMA | {"num_hidden_layers": 7}),
    "gemma3, linear": (
        "gemma3_text",
        "gemma",
        _GEMMA
        | {
            "layer_types": [_WINDOWED, _WINDOWED, _FULL],
            "rope_parameters": {
                _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 3000.0},
                _WINDOWED: {"rope_type": "default", "rope_theta": 50.0},
            },
        },
    ),
    "phi3": ("phi3", "spm", {"tie_word_embeddings": False, "max_position_embeddings": 4096}),
    "phi3, long factors": (
        "phi3",
        "spm",
        _longrope(4, 32) | {"original_max_position_embeddings": 32},
    ),
    "phi3, partial with short factors": ("phi3", "gpt-4o", _PHI3_SHORT),
    "gpt2": ("gpt2", "gpt-2", {"n_inner": 96}),
}

_UNTIED = {"tie_word_embeddings": False}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0}
_GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 2.0}
_GRANITE_4 = _GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
_GRANITE_4 |= {"shared_intermediate_size": 160, "mamba_n_heads": 8}
_LOCAL = {"num_local_experts": 5, "num_experts_per_tok": 2}
_ROUTED = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_SHARED = _ROUTED | {"shared_expert_intermediate_size": 32}
_QWEN3_MOE = _ROUTED | {"head_dim": 16, "norm_topk_prob": True}
_BALANCED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_BALANCED |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
_BALANCED |= {"first_k_dense_replace": 1, "num_hidden_layers": 3}
_DEEPSEEK = _BALANCED | {"num_key_value_heads": 8, "q_lora_rank": 96, "kv_lora_rank": 32}
_DEEPSEEK |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 12}
_MSCALE = {"mscale": 0.8, "mscale_all_dim": 0.8}
_MINISTRAL = {"head_dim": 16} | _rope(
    "yarn", llama_4_scaling_beta=0.3, mscale=1.0, mscale_all_dim=1.0, **_YARN
)
_QWEN35 = {"num_hidden_layers": 4, "head_dim": 32, "linear_num_key_heads": 2}
_QWEN35 |= {"linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_QWEN35 |= _rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1])
_QWEN_VL = {"head_dim": 16} | _rope("default", mrope_section=[4, 2, 2], mrope_interleaved=True)
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "num_hidden_layers": 4}
_GEMMA4 |= {"layer_types": [_WINDOWED, _FULL] * 2, "final_logit_softcapping": 3.0}
_GEMMA4_SMALL = _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_SMALL |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 416}
_GEMMA4_LARGE = _GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
_GEMMA4_LARGE |= {"num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 5}
_GEMMA4_LARGE |= {"top_k_experts": 2, "moe_intermediate_size": 96}
_OLMO3 = _UNTIED | {"num_hidden_layers": 4, "sliding_window": 8}
_OLMO3["rope_parameters"] = {
    _FULL: _rope("yarn", **_YARN)["rope_parameters"],
    _WINDOWED: _rope("default")["rope_parameters"],
}
_LFM2 = {"num_hidden_layers": 3, "full_attn_idxs": [1], "intermediate_size": 200}

_TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
_TOWER |= {"num_hidden_layers": 1, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "depth": 1}
_QWEN_TOWER |= {"out_hidden_size": 64, "patch_size": 4, "num_position_embeddings": 16}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}


def _seeing(text_type, tower):
    return {"text_type": text_type, "vision": tower}


_DEEPSTACK = _QWEN_TOWER | {"deepstack_visual_indexes": [0]}

MODELS = _DENSE | {
    "qwen35": ("qwen3_5", "qwen35", _QWEN35 | _seeing("qwen3_5_text", _QWEN_TOWER)),
    "qwen35moe": (
        "qwen3_5_moe",
        "qwen35",
        _QWEN35 | _SHARED | _UNTIED | _seeing("qwen3_5_moe_text", _QWEN_TOWER),
    ),
    "qwen35, text alone": ("qwen3_5_text", "qwen35", _QWEN35 | {"linear_num_value_heads": 2}),
    "qwen2moe": ("qwen2_moe", "qwen2", _SHARED),
    "qwen3moe": ("qwen3_moe", "qwen2", _QWEN3_MOE),
    "qwen3vl": ("qwen3_vl", "qwen2", _QWEN_VL | _seeing("qwen3_vl_text", _DEEPSTACK)),
    "qwen3vlmoe": (
        "qwen3_vl_moe",
        "qwen2",
        _QWEN_VL | _ROUTED | _seeing("qwen3_vl_moe_text", _DEEPSTACK),
    ),
    "gemma4": ("gemma4", "gemma", _GEMMA4_SMALL | _seeing("gemma4_text", _GEMMA4_TOWER)),
    "gemma4 with experts": ("gemma4_text", "gemma", _GEMMA4_LARGE),
    "gpt-oss": (
        "gpt_oss",
        "gpt-4o",
        _LOCAL | _UNTIED | {"head_dim": 16, "sliding_window": 8} | _rope("yarn", **_YARN),
    ),
    "granite": ("granite", "smollm", _GRANITE),
    "granitemoe": ("granitemoe", "smollm", _GRANITE | _LOCAL),
    "granitemoeshared": (
        "granitemoeshared",
        "smollm",
        _GRANITE | _LOCAL | {"shared_intermediate_size": 160},
    ),
    "granite 4": ("granitemoehybrid", "dbrx", _GRANITE_4 | {"num_local_experts": 0}),
    "granite 4 with experts": ("granitemoehybrid", "dbrx", _GRANITE_4 | _LOCAL),
    "mixtral": ("mixtral", "spm", _UNTIED | {"num_local_experts": 8}),
    "mistral3": (
        "mistral3",
        "tekken",
        _MINISTRAL | _seeing("ministral3", _TOWER | {"head_dim": 8}),
    ),
    "smollm3": ("smollm3", "llama-bpe", {"num_hidden_layers": 5}),
    "olmo2": ("olmo2", "dbrx", {}),
    "olmo3": ("olmo3", "dbrx", _OLMO3),
    "lfm2": ("lfm2", "llama-bpe", _LFM2 | {"block_multiple_of": 32}),
    "glm4": ("glm4", "glm4", _UNTIED | {"head_dim": 16}),
    "glm4moe": ("glm4_moe", "glm4", _BALANCED | _UNTIED | {"head_dim": 16, "use_qk_norm": True}),
    "deepseek2": ("deepseek_v3", "deepseek-v3", _DEEPSEEK | _rope("yarn", **_YARN, **_MSCALE)),
    "deepseek2, full queries": ("deepseek_v3", "deepseek-v3", _DEEPSEEK | {"q_lora_rank": None}),
}
