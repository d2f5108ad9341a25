"""From hidden states to logits and log-probabilities, a chunk of logits at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from afinar.autograd.lora import linear
from afinar.autograd.loss import capped, chunks, linear_log_probs
from afinar.kernels.frozen import Frozen
from afinar.nn.precision import Compute
from afinar.nn.token_rows import TokenRows


class Head(Protocol):
    """`Network` documents `logits` and `log_probs`."""

    @property
    def inputs(self) -> int: ...

    @property
    def outputs(self) -> int: ...

    @property
    def trained(self) -> list[Tensor]:
        """The parameters that its logits depend on."""

    def at_temperature(self, temperature: float) -> "Head":
        """One whose logits are divided by it."""

    def logits(self, hidden: Tensor) -> Iterator[Tensor]: ...

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Tail:
    """What a model does after its head's linear layer: softcap · tanh(scale · y / softcap)."""

    scale: float = 1.0
    softcap: float | None = None

    def __truediv__(self, temperature: float) -> "Tail":
        return Tail(self.scale / temperature, self.softcap and self.softcap / temperature)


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

    @property
    def outputs(self) -> int:
        return self.weight.outputs

    @property
    def trained(self) -> list[Tensor]:
        return [self.token_rows.changes[-1]] if self.token_rows else []

    def at_temperature(self, temperature: float) -> "FrozenHead":
        bias = None if self.bias is None else self.bias / temperature
        return replace(self, bias=bias, tail=self.tail / temperature)

    def logits(self, hidden: Tensor) -> Iterator[Tensor]:
        for part in chunks(self._scaled(hidden), self.outputs):
            logits = linear(part, self.weight).float()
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
    """Its weight's gradient needs each token's factor, so several chunks' logits are made twice."""

    layer: torch.nn.Linear
    tail: Tail
    compute: Compute

    @property
    def inputs(self) -> int:
        return self.layer.in_features

    @property
    def outputs(self) -> int:
        return self.layer.out_features

    @property
    def trained(self) -> list[Tensor]:
        return [parameter for parameter in self.layer.parameters() if parameter.requires_grad]

    def at_temperature(self, temperature: float) -> "TrainedHead":
        return replace(self, tail=self.tail / temperature)

    def logits(self, hidden: Tensor) -> Iterator[Tensor]:
        return map(self._logits, chunks(hidden, self.layer.out_features))

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        def of_chunk(part: Tensor, wanted: Tensor) -> Tensor:
            return _chosen(self._logits(part), wanted)

        # With as many rows as the head has inputs, the logits are no larger than its gradient.
        size = max(self.inputs, len(chunks(hidden, self.outputs)[0]))
        if len(hidden) <= size:
            return of_chunk(hidden, targets)
        parts = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(of_chunk, *part, use_reentrant=False) for part in parts])

    def _logits(self, hidden: Tensor) -> Tensor:
        logits, bias = self.compute.linear(hidden, self.layer.weight).float(), self.layer.bias
        logits = logits if bias is None else logits + bias
        return capped(
            logits if self.tail.scale == 1 else logits * self.tail.scale, self.tail.softcap
        )


@dataclass(frozen=True)
class NoHead:
    """For a body that ends in logits: a classifier's, or one whose head cannot be split off."""

    inputs: int
    scale: float = 1.0

    @property
    def outputs(self) -> int:
        return self.inputs

    @property
    def trained(self) -> list[Tensor]:
        return []

    def at_temperature(self, temperature: float) -> "NoHead":
        return replace(self, scale=self.scale / temperature)

    def logits(self, hidden: Tensor) -> Iterator[Tensor]:
        return (part.float() * self.scale for part in chunks(hidden, self.inputs))

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return _chosen(hidden.float() * self.scale, targets)


def _chosen(logits: Tensor, targets: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
