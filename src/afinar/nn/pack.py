"""The input of one run through a network."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from afinar.kernels.devices import send
from afinar.kernels.segments import Segment, segments_of


class Span(NamedTuple):
    """Tokens that go on from what a row of a cache holds."""

    row: int
    start: int
    """The position of the first."""
    tokens: Sequence[int]


@dataclass(frozen=True)
class Pack:
    """Rows end to end with no padding. What they all begin with comes first, and only once."""

    tokens: Tensor
    positions: Tensor
    """Each token's place in its own row."""
    bounds: list[int]
    """The shared prefix is [0, bounds[0]), and the rest of row i is [bounds[i], bounds[i + 1])."""
    predictors: Tensor
    """Indices of the tokens whose next token is wanted, sequence after sequence."""
    targets: Tensor
    """Those next tokens, where they are known. For a classifier, each row's label."""
    spans: Sequence[Span] = ()
    """The rows, if they are to be run with a cache."""
    token_types: Tensor | None = None
    """For pairs of texts to classify, 1 at each token of the second."""
    parents: tuple[int | None, ...] = ()
    """For each row, any earlier one that it goes on from, as an answer does from its prompt."""

    @staticmethod
    def continuing(spans: Sequence[Span]) -> "Pack":
        """Each span's last token predicts."""
        bounds = [0, *itertools.accumulate(len(span.tokens) for span in spans)]
        positions = (span.start + i for span in spans for i in range(len(span.tokens)))
        return Pack(
            tokens=torch.tensor([token for span in spans for token in span.tokens]),
            positions=torch.tensor(list(positions)),
            bounds=bounds,
            predictors=torch.tensor(bounds[1:]) - 1,
            targets=torch.empty(0, dtype=torch.long),
            spans=spans,
        )

    @property
    def sequences(self) -> list[Segment]:
        """The rows that no other goes on from."""
        shared = {0} if self.bounds[0] else set()
        shared |= {self.bounds[parent] for parent in self.parents if parent is not None}
        segments = segments_of(tuple(self.bounds), self.parents)
        return [each for each in segments if each.start not in shared]

    @property
    def longest(self) -> int:
        """The tokens in the longest sequence."""
        return max(each.before + each.stop - each.start for each in self.sequences)

    def to(self, device: torch.device) -> "Pack":
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        moved: dict[str, Any] = {name: send(x, device) for name, x in tensors.items()}
        return replace(self, **moved)
