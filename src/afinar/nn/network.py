"""The one way to run a model, for training, scoring and generating."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from afinar.kernels.devices import send
from afinar.nn.head import FrozenHead, Head
from afinar.nn.lora import Lora
from afinar.nn.pack import Pack
from afinar.nn.precision import Compute
from afinar.nn.token_rows import TokenRows


class Cache(Protocol):
    """What a network keeps of some sequences, so as not to run their tokens again.

    Each row of a pack names one of the cache's rows, which must hold all the positions before that
    row's first. Whatever it held from there on is replaced.
    """

    extends_by_many: bool
    """Whether it can go on by several tokens. If not, a prompt should come whole."""

    def copy(self, source: int, target: int, length: int) -> None:
        """Make one row begin with the first `length` tokens of another."""


class Network(torch.nn.Module):
    """A model's body and its head. The weights to train are the parameters that require a gradient.

    The two are apart because logits are a hundred times the size of hidden states.
    """

    head: Head
    takes_rows_singly = False
    """Whether it must call its layers once for each row of a pack."""

    def __init__(self, config: Any, compute: Compute, lora: Lora) -> None:
        super().__init__()
        self.config, self.compute = config, compute
        # Layers only refer to these, so their names are the same however the model is run.
        self.lora = torch.nn.ModuleList(lora.values()).to(compute.device)
        self.token_rows: TokenRows | None = None
        self.recompute = False
        """Keep only each layer's input, and run the layer again in the backward pass."""

    def hidden(self, pack: Pack, cache: Cache | None = None) -> Tensor:
        """What the head takes, as [predictors, width]. With a cache there is no gradient."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and cache is None):
            states: Tensor = self(pack, cache)  # by way of the hooks that gather sharded weights
        return states

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """log softmax(logits / temperature)[target] as [predictors], with a gradient for each."""
        head = self.head if temperature == 1 else self.head.at_temperature(temperature)
        return head.log_probs(hidden, send(targets, hidden.device))

    def logits(self, hidden: Tensor) -> Iterator[Tensor]:
        """float32 [predictors, vocabulary or labels], in order, some predictors at a time."""
        return self.head.logits(hidden)

    def train_tokens(self, rows: TokenRows) -> None:
        self.token_rows = rows.to(self.compute.device)
        if isinstance(self.head, FrozenHead):
            self.head = replace(self.head, token_rows=rows)

    def forward(self, pack: Pack, cache: Any) -> Tensor:
        """The body, for `hidden` to call."""
        raise NotImplementedError

    def new_cache(self, rows: int, length: int) -> Cache:
        """For so many sequences. It makes room for `length` tokens of each, and grows if needed."""
        raise NotImplementedError

    def activation_bytes(self, tokens: int, recompute: bool, longest: int = 0) -> int:
        """About how much memory a micro-batch takes in training, given its longest row."""
        raise NotImplementedError

    def _score_bytes(self, tokens: int, recompute: bool, longest: int, is_eager: bool) -> int:
        """Eager attention keeps every weight of its softmax, in float32 and once more, and so does
        any on MPS, which has no fused backward pass. Rows are padded, which may double the tokens.
        """
        if not (is_eager or self.compute.device.type == "mps"):
            return 0
        layers = 2 + (0 if recompute else self.config.num_hidden_layers)
        heads = getattr(self.config, "num_attention_heads", 0)
        padded = tokens if tokens <= longest or self.compute.device.type == "cpu" else 2 * tokens
        return int(layers * heads * padded * longest * (4 + self.compute.activations.itemsize))
