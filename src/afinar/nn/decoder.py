"""Llama and its close relatives on our own operations, computing what transformers does."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from afinar.adapters.classifiers import is_classifier
from afinar.autograd.attention import packed_attention
from afinar.autograd.lora import linear, lora_linear
from afinar.autograd.loss import Scores, chunks, linear_cross_entropy
from afinar.autograd.pointwise import rms_norm, rotate, swiglu
from afinar.checkpoint import Checkpoint
from afinar.nn.base import Network
from afinar.nn.loading import to_torch
from afinar.nn.lora import Lora, Update
from afinar.nn.pack import Pack
from afinar.nn.precision import Compute
from afinar.nn.weights import frozen

_FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # the others vary with a row's length
_DROPOUTS = ("attention_dropout", "resid_pdrop")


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
        and config.rope_parameters["rope_type"] in _FIXED_ROTATIONS
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and (window is None or window >= config.max_position_embeddings)
        and getattr(config, "is_causal", True)
        and not any(getattr(config, name, 0) for name in _DROPOUTS)
        and expected == {name: tensor.shape for name, tensor in model.items()}
    )


def _read(model: Checkpoint, compute: Compute, name: str) -> Tensor:
    return to_torch(model[name], compute.activations).to(compute.device)


class _Projections(torch.nn.Module):
    """One or several linear layers with the same input, stacked, each with its update or none."""

    def __init__(
        self, model: Checkpoint, compute: Compute, lora: Lora, parent: str, *children: str
    ) -> None:
        super().__init__()
        names = [f"{parent}.{c}" for c in children if f"{parent}.{c}.weight" in model]
        matrices = [model[f"{name}.weight"] for name in names]
        self.weight = frozen(matrices, compute)
        self.widths = [matrix.height for matrix in matrices]
        biases = [_read(model, compute, f"{n}.bias") for n in names if f"{n}.bias" in model]
        self.bias = torch.cat(biases) if biases else None
        self.updates = [lora.get(name) for name in names]

    def forward(self, x: Tensor) -> Tensor:
        first = next(filter(None, self.updates), None)
        if first is None:
            y = linear(x, self.weight)
        else:
            factors = [self._factors(i, first) for i in range(len(self.updates))]
            dropout = first.dropout if self.training else 0.0
            y = lora_linear(x, self.weight, factors, scale=first.scale, dropout=dropout)
        if any(update and update.magnitude is not None for update in self.updates):
            y = y * torch.cat([self._gain(i, x) for i in range(len(self.updates))]).to(x.dtype)
        return y if self.bias is None else y + self.bias

    def _factors(self, index: int, first: Update) -> tuple[Tensor, Tensor]:
        """A projection's A and B for the first update's scale. With no update their rank is 0."""
        update = self.updates[index]
        if update is None:
            return first.lora_A.detach()[:0], first.lora_B.new_empty(self.widths[index], 0)
        a = update.lora_A
        return a if update.scale == first.scale else a * (update.scale / first.scale), update.lora_B

    def _gain(self, index: int, like: Tensor) -> Tensor:
        update = self.updates[index]
        if update is None or update.magnitude is None:
            return like.new_ones(self.widths[index])
        return update.gain(lambda a: self.weight.forward(a.to(like)).split(self.widths, 1)[index])


class _Layer(torch.nn.Module):
    def __init__(
        self, model: Checkpoint, config: Any, compute: Compute, lora: Lora, name: str
    ) -> None:
        super().__init__()
        attention = partial(_Projections, model, compute, lora, f"{name}.self_attn")
        mlp = partial(_Projections, model, compute, lora, f"{name}.mlp")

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
        self, x: Tensor, cos: Tensor, sin: Tensor, bounds: Sequence[int], wanted: Tensor | None
    ) -> Tensor:
        """The output for all tokens, or for those that are `wanted`."""
        size = 2 * cos.shape[2]
        qkv = self.qkv(rms_norm(x, self.attention_norm, self.epsilon)).reshape(len(x), -1, size)
        qk, v = qkv.split([sum(self.heads), self.heads[1]], dim=1)
        if self.head_norms:
            pairs = zip(qk.split(self.heads, dim=1), self.head_norms, strict=True)
            qk = torch.cat([rms_norm(part, gain, self.epsilon) for part, gain in pairs], dim=1)
        q, k = rotate(qk, cos, sin).split(self.heads, dim=1)
        attended = packed_attention(q, k, v, bounds).flatten(1)
        if wanted is not None:
            x, attended = x[wanted], attended[wanted]
        x = x + self.output(attended)
        gated = swiglu(self.gate_up(rms_norm(x, self.mlp_norm, self.epsilon)))
        result: Tensor = x + self.down(gated)
        return result


class Decoder(Network):
    def __init__(self, model: Checkpoint, skeleton: Any, compute: Compute, lora: Lora) -> None:
        super().__init__(skeleton.config, compute, lora)
        self.rotary = type(skeleton.model.rotary_emb)(self.config).to(compute.device)
        self.embedding = _read(model, compute, _EMBEDDING)
        head = _read(model, compute, _HEAD) if _HEAD in model else self.embedding
        # What all rows have in common changes no probability, and would use up the few bits.
        self.head = compute.freeze(head - head.mean(0) if compute.product_bits == 8 else head)
        self.final_norm = _read(model, compute, "model.norm.weight")
        self.layers = torch.nn.ModuleList(
            _Layer(model, self.config, compute, lora, f"model.layers.{index}")
            for index in range(self.config.num_hidden_layers)
        )

    def forward(self, pack: Pack) -> Scores:
        pack = pack.to(self.compute.device)
        return linear_cross_entropy(self.features(pack), self.head, pack.targets)

    def logits(self, pack: Pack) -> Iterator[Tensor]:
        features = self.features(pack)
        return (self.head.forward(part).float() for part in chunks(features, self.head.outputs))

    def features(self, pack: Pack) -> Tensor:
        """What the head takes, for each target."""
        pack = pack.to(self.compute.device)
        x = self.embedding[pack.tokens]
        cos, sin = (w[0, :, None].chunk(2, 2)[0] for w in self.rotary(x, pack.positions[None]))
        for layer in self.layers:
            # After the last attention no token sees another, so only the predictors go on.
            inputs = x, cos, sin, pack.bounds, pack.predictors if layer is self.layers[-1] else None
            x = (
                checkpoint(layer, *inputs, use_reentrant=False)
                if self.recompute
                else layer(*inputs)
            )
        return rms_norm(x, self.final_norm, self.config.rms_norm_eps)

    def pass_bytes(self, tokens: int, recompute: bool) -> int:
        width, layers = self.config.hidden_size, len(self.layers)
        saved = 8 * width + 3 * self.config.intermediate_size
        values = 2 * saved + layers * (width if recompute else saved)
        return int(tokens * values * self.compute.activations.itemsize)
