"""From hidden states to logits and log-probabilities, a chunk of logits at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from afinar.autograd.loss import capped, chunks, linear_log_probs
from afinar.kernels.frozen import Frozen
from afinar.nn.precision import Compute
from afinar.nn.token_rows import TokenRows


class Head(Protocol):
    """`Network` documents its two methods."""

    @property
    def inputs(self) -> int: ...

    def logits(self, hidden: Tensor) -> Iterator[Tensor]: ...

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Tail:
    """What a model does after its head's linear layer: softcap · tanh(scale · y / softcap)."""

    scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True)
class FrozenHead:
    weight: Frozen
    inputs: int
    bias: Tensor | None
    tail: Tail
    token_rows: TokenRows | None = None

    @staticmethod
    def of(weight: Tensor, bias: Tensor | None, tail: Tail, compute: Compute) -> "FrozenHead":
        if compute.integer_bits == 8:
            # What all rows have in common changes no probability, and would use up the few bits.
            # Under a soft cap it does change them.
            if tail.softcap is None:
                weight = weight - weight.mean(0)
            else:
                compute = compute.precise()
        bias = None if bias is None else bias.float() * tail.scale
        return FrozenHead(compute.freeze(weight), weight.shape[1], bias, tail)

    def logits(self, hidden: Tensor) -> Iterator[Tensor]:
        for part in chunks(self._scaled(hidden), self.weight.outputs):
            logits = self.weight.forward(part).float()
            logits = self.token_rows.added_to(logits, part) if self.token_rows else logits
            yield capped(logits if self.bias is None else logits + self.bias, self.tail.softcap)

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        hidden = self._scaled(hidden)
        rows = self.token_rows
        added = (rows.tokens, rows.logits(hidden).float()) if rows else (None, None)
        return linear_log_probs(hidden, self.weight, targets, self.bias, self.tail.softcap, *added)

    def _scaled(self, hidden: Tensor) -> Tensor:
        return hidden if self.tail.scale == 1 else hidden * self.tail.scale


@dataclass(frozen=True)
class TrainedHead:
    """Its weight's gradient needs each token's factor, so the backward pass makes logits again."""

    layer: torch.nn.Linear
    tail: Tail

    @property
    def inputs(self) -> int:
        return self.layer.in_features

    def logits(self, hidden: Tensor) -> Iterator[Tensor]:
        return map(self._logits, chunks(hidden, self.layer.out_features))

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        def of_chunk(part: Tensor, wanted: Tensor) -> Tensor:
            return _chosen(self._logits(part), wanted)

        parts = zip(*(chunks(x, self.layer.out_features) for x in (hidden, targets)), strict=True)
        return torch.cat([checkpoint(of_chunk, *part, use_reentrant=False) for part in parts])

    def _logits(self, hidden: Tensor) -> Tensor:
        weight, bias = self.layer.weight.to(hidden.dtype), self.layer.bias
        logits = (hidden @ weight.T).float()
        logits = logits if bias is None else logits + bias
        return capped(
            logits if self.tail.scale == 1 else logits * self.tail.scale, self.tail.softcap
        )


@dataclass(frozen=True)
class NoHead:
    """For a body that ends in logits: a classifier's, or one whose head cannot be split off."""

    inputs: int

    def logits(self, hidden: Tensor) -> Iterator[Tensor]:
        return (part.float() for part in chunks(hidden, self.inputs))

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return _chosen(hidden.float(), targets)


def _chosen(logits: Tensor, targets: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
