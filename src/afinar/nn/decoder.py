"""Llama and its close relatives on our own operations, computing what transformers does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from afinar.adapters.classifiers import is_classifier
from afinar.autograd.pointwise import rms_norm, rotate, swiglu
from afinar.checkpoint import Checkpoint
from afinar.kernels.cpu.byte_weights import ByteWeights
from afinar.kernels.cpu.compact import Compact
from afinar.nn.configs import has_dropout, has_fixed_rotation
from afinar.nn.head import FrozenHead, Tail
from afinar.nn.inference_weights import compact
from afinar.nn.kv_cache import Attend, KvCache, attention_for
from afinar.nn.linear import AdaptedLinear
from afinar.nn.loading import to_torch
from afinar.nn.lora import Lora
from afinar.nn.network import Network
from afinar.nn.pack import Pack
from afinar.nn.precision import Compute
from afinar.nn.weights import frozen

_FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def fits(model: Checkpoint, skeleton: Any) -> bool:
    """Whether this decoder is known to equal the model's own code."""
    config = skeleton.config
    if config.model_type not in _FAMILIES or is_classifier(model):
        return False
    expected = {name: tuple(weight.shape) for name, weight in skeleton.state_dict().items()}
    if config.tie_word_embeddings:
        del expected[_HEAD]
    window = getattr(config, "sliding_window", None)
    return (
        config.hidden_act == "silu"
        and has_fixed_rotation(config)
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and (window is None or window >= config.max_position_embeddings)
        and getattr(config, "is_causal", True)
        and not has_dropout(config)
        and expected == {name: tensor.shape for name, tensor in model.items()}
    )


def _read(model: Checkpoint, compute: Compute, name: str) -> Tensor:
    return to_torch(model[name], compute.activations).to(compute.device)


def _projections(
    model: Checkpoint, compute: Compute, lora: Lora, parent: str, *children: str
) -> AdaptedLinear:
    """Those of these layers that the model has, stacked."""
    names = [f"{parent}.{child}" for child in children if f"{parent}.{child}.weight" in model]
    matrices = [model[f"{name}.weight"] for name in names]
    biases = [_read(model, compute, f"{name}.bias") for name in names if f"{name}.bias" in model]
    return AdaptedLinear(
        frozen(matrices, compute),
        torch.cat(biases) if biases else None,
        [matrix.height for matrix in matrices],
        [lora.get(name) for name in names],
    )


class _Layer(torch.nn.Module):
    def __init__(
        self, model: Checkpoint, config: Any, compute: Compute, lora: Lora, name: str
    ) -> None:
        super().__init__()
        attention = partial(_projections, model, compute, lora, f"{name}.self_attn")
        mlp = partial(_projections, model, compute, lora, f"{name}.mlp")

        def norm(child: str) -> Tensor:
            return _read(model, compute, f"{name}.{child}.weight")

        self.heads = (config.num_attention_heads, config.num_key_value_heads)
        self.epsilon = config.rms_norm_eps
        self.attention_norm = norm("input_layernorm")
        self.qkv = attention("q_proj", "k_proj", "v_proj", "qkv_proj")  # Phi-3 stores them stacked
        has_head_norms = f"{name}.self_attn.q_norm.weight" in model
        self.head_norms = [norm(f"self_attn.{x}_norm") for x in "qk" if has_head_norms]
        self.output = attention("o_proj")
        self.mlp_norm = norm("post_attention_layernorm")
        self.gate_up = mlp("gate_proj", "up_proj", "gate_up_proj")
        self.down = mlp("down_proj")

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend, wanted: Tensor | None
    ) -> Tensor:
        """The output for all tokens, or for those that are `wanted`."""
        size = 2 * cos.shape[2]
        qkv = self.qkv(rms_norm(x, self.attention_norm, self.epsilon)).view(x.shape[0], -1, size)
        qk, v = qkv.split_with_sizes([sum(self.heads), self.heads[1]], dim=1)
        v = v.clone() if v.requires_grad else v  # a view would keep all of qkv on the tape
        if self.head_norms:
            pairs = zip(qk.split(self.heads, dim=1), self.head_norms, strict=True)
            qk = torch.cat([rms_norm(part, gain, self.epsilon) for part, gain in pairs], dim=1)
        q, k = rotate(qk, cos, sin).split_with_sizes(self.heads, dim=1)
        attended = attend(q, k, v, size**-0.5).flatten(1)
        if wanted is not None:  # index_select's gradient adds up repeats in a fixed order
            x, attended = x.index_select(0, wanted), attended.index_select(0, wanted)
        x = x + self.output(attended)
        gated = swiglu(self.gate_up(rms_norm(x, self.mlp_norm, self.epsilon)))
        result: Tensor = x + self.down(gated)
        return result


def _ends(model: Checkpoint, compute: Compute) -> tuple[Callable[[Tensor], Tensor], FrozenHead]:
    """The embedding and the head, which are held once if they are tied."""
    stored = model[_EMBEDDING]
    table = compact([stored], compute) if compute.compact else None
    if isinstance(table, Compact | ByteWeights):
        held = frozen([model[_HEAD]], compute) if _HEAD in model else table
        return table.rows, FrozenHead(held, stored.width, None, Tail())
    embedding = _read(model, compute, _EMBEDDING)
    weight = _read(model, compute, _HEAD) if _HEAD in model else embedding
    head = FrozenHead.of(weight, None, Tail(), compute)
    if compute.integer_bits and torch.equal(narrow := embedding.bfloat16(), embedding):
        embedding = narrow  # the head has its own copy, and these values need only half the room
    return lambda tokens: embedding[tokens].to(compute.activations), head


class Decoder(Network):
    def __init__(self, model: Checkpoint, skeleton: Any, compute: Compute, lora: Lora) -> None:
        super().__init__(skeleton.config, compute, lora)
        self.rotary = type(skeleton.model.rotary_emb)(self.config).to(compute.device)
        self.embed, self.head = _ends(model, compute)
        self.final_norm = _read(model, compute, "model.norm.weight")
        self.layers = torch.nn.ModuleList(
            _Layer(model, self.config, compute, lora, f"model.layers.{index}")
            for index in range(self.config.num_hidden_layers)
        )

    def forward(self, pack: Pack, cache: KvCache | None) -> Tensor:
        pack, attend = pack.to(self.compute.device), attention_for(pack, cache)
        x = self.embed(pack.tokens)
        x = self.token_rows.embedded(pack.tokens, x) if self.token_rows else x
        cos, sin = (w[0, :, None].chunk(2, 2)[0] for w in self.rotary(x, pack.positions[None]))
        for layer in self.layers:
            # After the last attention no token sees another, so only the predictors go on.
            inputs = x, cos, sin, attend, pack.predictors if layer is self.layers[-1] else None
            x = (
                checkpoint(layer, *inputs, use_reentrant=False)
                if self.recompute
                else layer(*inputs)
            )
        return rms_norm(x, self.final_norm, self.config.rms_norm_eps)

    def new_cache(self, rows: int, length: int) -> KvCache:
        return KvCache(rows, length)

    def activation_bytes(self, tokens: int, recompute: bool, longest: int = 0) -> int:
        width, layers = self.config.hidden_size, len(self.layers)
        saved = 8 * width + 3 * self.config.intermediate_size
        values = 2 * saved + layers * (width if recompute else saved)
        scores = self._score_bytes(tokens, recompute, longest, is_eager=False)
        return int(tokens * values * self.compute.activations.itemsize) + scores
