"""A Llama decoder on our own operations. It computes what transformers' does, on packed rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from afinar.autograd.attention import packed_attention
from afinar.autograd.frozen import Frozen
from afinar.autograd.lora import lora_linear
from afinar.autograd.loss import Scores, linear_cross_entropy
from afinar.autograd.pointwise import rms_norm, rotate, swiglu
from afinar.checkpoint import Checkpoint
from afinar.nn.loading import to_torch
from afinar.nn.lora import Lora, Pair
from afinar.nn.pack import Pack
from afinar.nn.precision import Precision

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # the others vary with a row's length


def fits(model: Checkpoint, skeleton: Any) -> bool:
    """Whether this decoder is known to equal the model's own code."""
    config = skeleton.config
    if config.model_type != "llama":
        return False
    expected = {name: tuple(weight.shape) for name, weight in skeleton.state_dict().items()}
    if config.tie_word_embeddings:
        del expected[_HEAD]
    return (
        config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in _FIXED_ROTATIONS
        and not (config.attention_bias or config.mlp_bias or config.attention_dropout)
        and expected == {name: tensor.shape for name, tensor in model.items()}
    )


@dataclass(frozen=True)
class _Linear:
    """One or several projections of the same input, stacked."""

    weight: Frozen
    factors: list[Pair]
    scale: float

    def __call__(self, x: Tensor) -> Tensor:
        return lora_linear(x, self.weight, self.factors, self.scale)


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: _Linear
    output: _Linear
    mlp_norm: Tensor
    gate_up: _Linear
    down: _Linear


class Llama:
    def __init__(self, model: Checkpoint, skeleton: Any, lora: Lora, precision: Precision) -> None:
        def read(module: str) -> Tensor:
            return to_torch(model[f"{module}.weight"], precision.activations)

        def linear(parent: str, *projections: str) -> _Linear:
            modules = [f"{parent}.{projection}_proj" for projection in projections]
            weight = precision.freeze(torch.cat([read(module) for module in modules]))
            return _Linear(weight, [lora.factors[m] for m in modules if lora.factors], lora.scale)

        self.config = skeleton.config
        self.rotary = type(skeleton.model.rotary_emb)(self.config)
        self.embedding = to_torch(model[_EMBEDDING], precision.activations)
        self.head = precision.freeze(read("lm_head") if _HEAD in model else self.embedding)
        self.final_norm = read("model.norm")
        self.layers = [
            _Layer(
                read(f"{layer}.input_layernorm"),
                linear(f"{layer}.self_attn", "q", "k", "v"),
                linear(f"{layer}.self_attn", "o"),
                read(f"{layer}.post_attention_layernorm"),
                linear(f"{layer}.mlp", "gate", "up"),
                linear(f"{layer}.mlp", "down"),
            )
            for layer in (f"model.layers.{i}" for i in range(self.config.num_hidden_layers))
        ]

    def __call__(self, pack: Pack) -> Scores:
        config = self.config
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        size, epsilon = config.head_dim, config.rms_norm_eps
        x = self.embedding[pack.tokens]
        cos, sin = (wave[0, :, None, : size // 2] for wave in self.rotary(x, pack.positions[None]))
        for layer in self.layers:
            qkv = layer.qkv(rms_norm(x, layer.attention_norm, epsilon)).reshape(len(x), -1, size)
            qk, v = qkv.split([heads + kv_heads, kv_heads], dim=1)
            q, k = rotate(qk, cos, sin).split([heads, kv_heads], dim=1)
            attended = packed_attention(q, k, v, pack.bounds, size**-0.5).flatten(1)
            if layer is self.layers[-1]:  # from here on, no token sees another
                x, attended = x[pack.predictors], attended[pack.predictors]
            x = x + layer.output(attended)
            x = x + layer.down(swiglu(layer.gate_up(rms_norm(x, layer.mlp_norm, epsilon))))
        return linear_cross_entropy(rms_norm(x, self.final_norm, epsilon), self.head, pack.targets)
