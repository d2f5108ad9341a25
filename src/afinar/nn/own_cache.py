"""A cache for models whose state is more than keys and values, kept by their own code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from afinar.nn.pack import Span

Step = Callable[[list[int], int, dict[str, Any]], tuple[Tensor, dict[str, Any]]]
"""Runs tokens from a position on, given a state. Gives the last hidden state and the new state."""


@dataclass
class _Row:
    tokens: list[int] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)
    """The module's argument that stands for all those tokens, if it has one."""


class OwnCache:
    """A recurrent state cannot be wound back, and many take only one token at a time.

    So a row that does anything but go on by one token is run again from its start.
    """

    extends_by_many = False

    def __init__(self, rows: int, turning_point: int | None) -> None:
        """Past `turning_point` tokens, the model rotates all of a row's tokens in another way."""
        self._rows, self._turning_point = [_Row() for _ in range(rows)], turning_point

    def copy(self, source: int, target: int, length: int) -> None:
        self._rows[target] = _Row(self._rows[source].tokens[:length])

    def extend(self, span: Span, step: Step) -> Tensor:
        row = self._rows[span.row]
        goes_on = span.start == len(row.tokens) != self._turning_point and len(span.tokens) == 1
        row.tokens[span.start :] = span.tokens
        start, state = (span.start, row.state) if goes_on and row.state else (0, {})
        hidden, row.state = step(row.tokens[start:], start, state)
        return hidden
