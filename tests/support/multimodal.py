"""A tiny Gemma 3 with a vision tower, which is as deep as its language model and larger."""

import torch
import transformers

from tests.support import tiny

_VISION = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2}
_VISION |= {"num_hidden_layers": 2, "image_size": 8, "patch_size": 4}


def model(seed=0):
    torch.manual_seed(seed)
    config = transformers.Gemma3Config(
        text_config=tiny.SIZES | {"head_dim": 8}, vision_config=_VISION, mm_tokens_per_image=4
    )
    return tiny.tuned(transformers.Gemma3ForConditionalGeneration(config), seed).eval()
