"""GPT-2, whose matrices are stored as [inputs, outputs]."""

from dataclasses import replace

import numpy as np

from afinar.architectures.families.common import (
    HEAD,
    HEADS_FILL_THE_WIDTH,
    INNER,
    MLP_SIZE,
    SIZES,
    TANH_GELU,
    VOCABULARY,
    WIDTH,
    outer,
    queries_keys_values,
    without,
)
from afinar.architectures.family import Family, Setting, Size, Storage, Trait, Weight
from afinar.architectures.layouts import TRANSPOSED


def _layer(name: str, gguf_name: str, *axes: Size) -> Weight:
    names = f"transformer.h.{{layer}}.{name}", f"blk.{{layer}}.{gguf_name}"
    return outer(*names, *axes, bias=True, layouts=(TRANSPOSED,) * (len(axes) == 2))


FAMILIES = (
    Family(
        name="gpt2",
        model_type="gpt2",
        model_class="GPT2LMHeadModel",
        weights=(
            outer("transformer.wte", "token_embd", VOCABULARY, WIDTH),
            outer(
                *("transformer.wpe", "position_embd", "max_position_embeddings", WIDTH),
                storage=Storage.FLOAT32,
            ),
            _layer("ln_1", "attn_norm", WIDTH),
            _layer("attn.c_attn", "attn_qkv", WIDTH, queries_keys_values),
            _layer("attn.c_proj", "attn_output", WIDTH, WIDTH),
            _layer("ln_2", "ffn_norm", WIDTH),
            _layer("mlp.c_fc", "ffn_up", WIDTH, INNER),
            _layer("mlp.c_proj", "ffn_down", INNER, WIDTH),
            outer("transformer.ln_f", "output_norm", WIDTH, bias=True),
            HEAD,
        ),
        settings=(
            *SIZES,
            replace(MLP_SIZE, optional=True),
            Setting("layer_norm_epsilon", "attention.layer_norm_epsilon", np.float32),
        ),
        assumed={
            "activation_function": ("gelu_new", *TANH_GELU),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        },
        defaults={"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        spellings={
            "num_hidden_layers": "n_layer",
            "max_position_embeddings": "n_positions",
            WIDTH: "n_embd",
            INNER: "n_inner",
            "num_attention_heads": "n_head",
        },
        traits=(
            HEADS_FILL_THE_WIDTH,
            Trait(
                derive=lambda settings: {INNER: settings.get(INNER) or 4 * settings[WIDTH]},
                read=lambda metadata: {INNER: int(metadata[MLP_SIZE.gguf_key])},
            ),
            without("head_dim", "num_key_value_heads"),
        ),
        scalings=(),
    ),
)
