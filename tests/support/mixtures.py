"""Tiny mixtures of experts, one for each way that they are stored."""

import torch
import transformers

from tests.support import tiny

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
SETTINGS = {
    "qwen3_moe": {"num_experts": 6, "head_dim": 8, **_EXPERTS},
    "mixtral": {"num_local_experts": 6},
    "granitemoe": {"num_local_experts": 6, "intermediate_size": 32},  # a square gate and up
    "gpt_oss": {  # transposed and interleaved, with biases and a square down projection
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
        "head_dim": 8,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    "glm4_moe": {  # a dense first layer, shared experts, and routing by groups
        "n_routed_experts": 6,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        **_EXPERTS,
    },
}


def model(family, seed=0, **settings):
    built = tiny.model(family, seed, **SETTINGS.get(family, {}) | settings)
    with torch.no_grad():
        for name, tensor in built.state_dict().items():
            if name.endswith(("_proj_bias", "correction_bias")):
                tensor.normal_(0, 0.1)
    return built


def save(family, path, *, fused=False, seed=0, **settings):
    """As it is published, or else as transformers holds it."""
    return tiny.save(model(family, seed, **settings), path, save_original_format=not fused)


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
