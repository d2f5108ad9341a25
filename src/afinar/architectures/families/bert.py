"""BERT, as a model of embeddings."""

import numpy as np

from afinar.architectures.families.common import (
    HEADS_FILL_THE_WIDTH,
    INNER,
    MLP_SIZE,
    SIZES,
    TANH_GELU,
    VOCABULARY,
    WIDTH,
    outer,
    without,
)
from afinar.architectures.family import Family, Head, Setting, Size, Storage, Trait, Weight

TOKEN_TYPES = "type_vocab_size"


def _layer(name: str, gguf_name: str, *axes: Size) -> Weight:
    return outer(f"encoder.layer.{{layer}}.{name}", f"blk.{{layer}}.{gguf_name}", *axes, bias=True)


def _table(name: str, gguf_name: str, rows: str) -> Weight:
    return outer(f"embeddings.{name}_embeddings", gguf_name, rows, WIDTH, storage=Storage.FLOAT32)


FAMILIES = (
    Family(
        name="bert",
        model_type="bert",
        model_class="BertModel",
        weights=(
            outer("embeddings.word_embeddings", "token_embd", VOCABULARY, WIDTH),
            _table("position", "position_embd", "max_position_embeddings"),
            _table("token_type", "token_types", TOKEN_TYPES),
            outer("embeddings.LayerNorm", "token_embd_norm", WIDTH, bias=True),
            _layer("attention.self.query", "attn_q", WIDTH, WIDTH),
            _layer("attention.self.key", "attn_k", WIDTH, WIDTH),
            _layer("attention.self.value", "attn_v", WIDTH, WIDTH),
            _layer("attention.output.dense", "attn_output", WIDTH, WIDTH),
            _layer("attention.output.LayerNorm", "attn_output_norm", WIDTH),
            _layer("intermediate.dense", "ffn_up", INNER, WIDTH),
            _layer("output.dense", "ffn_down", WIDTH, INNER),
            _layer("output.LayerNorm", "layer_output_norm", WIDTH),
        ),
        settings=(
            *SIZES,
            MLP_SIZE,
            Setting("layer_norm_eps", "attention.layer_norm_epsilon", np.float32),
            Setting(TOKEN_TYPES, "tokenizer.ggml.token_type_count"),
        ),
        assumed={
            "hidden_act": ("gelu", *TANH_GELU),
            "position_embedding_type": ("absolute",),
            "is_decoder": (False,),
        },
        defaults={"layer_norm_eps": 1e-12, TOKEN_TYPES: 2, "tie_word_embeddings": True},
        traits=(
            HEADS_FILL_THE_WIDTH,
            Trait(write=lambda settings: {"attention.causal": np.bool_(False)}),
            without("head_dim", "num_key_value_heads"),
        ),
        head=Head.ABSENT,
        scalings=(),
    ),
)
