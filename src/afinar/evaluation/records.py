"""What scoring keeps of each row, and a file's scores.

Records from several processes join by concatenation, and give the scores that one process would.
"""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from afinar.checkpoint import Array


@dataclass(frozen=True)
class RowScore:
    """A row or a window, over its targets: the tokens to predict, or its one label."""

    loss: float
    """The sum of the targets' losses."""
    targets: int
    exact: bool | None
    """Whether each target was the likeliest choice. None for a row whose answers were cut."""
    label: int | None = None
    predicted: int | None = None
    """A classifier's likeliest label."""
    divergences: Array | None = None
    """KL(reference ‖ model) at each target."""
    agreements: int = 0
    """At how many targets the two have the same likeliest choice."""


def by_row(scores: Iterable[RowScore], sizes: Iterable[int]) -> list[RowScore]:
    """From the scores of sequences, of which a conversation may have needed several."""
    remaining = iter(scores)
    return [functools.reduce(_together, itertools.islice(remaining, size)) for size in sizes]


def _together(a: RowScore, b: RowScore) -> RowScore:
    divergences = [each for each in (a.divergences, b.divergences) if each is not None]
    return RowScore(
        loss=a.loss + b.loss,
        targets=a.targets + b.targets,
        exact=None if None in (a.exact, b.exact) else a.exact and b.exact,
        divergences=np.concatenate(divergences) if divergences else None,
        agreements=a.agreements + b.agreements,
    )


@dataclass(frozen=True)
class Score:
    """One model on one file. A score that does not apply is None."""

    data: str
    kind: str
    """chat, text or classify."""
    rows: int
    """For text, windows."""
    targets: int
    """The tokens, or labels, that were scored."""
    loss: float | None = None
    """The mean cross-entropy of a target, in nats. Rows without answers have none."""
    perplexity: float | None = None
    exact_match: float | None = None
    """The share of rows whose answers greedy decoding would write exactly, among those that
    fit the length limit."""
    accuracy: float | None = None
    f1: float | None = None
    kl: float | None = None
    kl_p99: float | None = None
    top_agreement: float | None = None
    errors: dict[str, float] = field(default_factory=dict)
    """Each score's standard error, by its name. A single row has none."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Every score that applies, by its name."""
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each score's 95% interval."""

    def __post_init__(self) -> None:
        if not self.metrics:  # a recipe's cache may hold a report from before this field
            self.metrics.update({k: v for k, v in vars(self).items() if isinstance(v, float)})


@dataclass(frozen=True)
class Judged:
    """One model's answer to one row."""

    text: str | None
    """None if only its choice was asked for."""
    finished: bool
    choice: str | None
    scores: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    """Two models on the same rows."""

    data: str
    metric: str
    model: str
    baseline: str
    difference: float
    """The model's score less the baseline's."""
    p_value: float
    """How often chance alone would give as large a difference."""
    significant: bool
    """Whether that is under 5%."""
