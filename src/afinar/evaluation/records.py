"""What scoring keeps of each row, and a file's scores from those records.

Records from several processes join by concatenation, and give the scores that one process would.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from afinar.checkpoint import Array
from afinar.evaluation import metrics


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
    loss: float
    """The mean cross-entropy of a target, in nats."""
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


def summarise(data: str, kind: str, rows: Sequence[RowScore]) -> Score:
    counts = [row.targets for row in rows]
    found = {"loss": metrics.ratio([row.loss for row in rows], counts)}
    if kind == "text":
        found["perplexity"] = metrics.perplexity(found["loss"])
    elif kind == "chat":
        if whole := [row.exact for row in rows if row.exact is not None]:
            found["exact_match"] = metrics.mean(whole)
    else:
        predicted, labels = np.array([(row.predicted, row.label) for row in rows]).T
        found["accuracy"] = metrics.accuracy(predicted, labels)
        found["f1"] = metrics.macro_f1(predicted, labels)
    if divergences := [row.divergences for row in rows if row.divergences is not None]:
        found["kl"] = metrics.ratio([row.sum(dtype=np.float64) for row in divergences], counts)
        found["kl_p99"] = metrics.quantile(divergences, 0.99)
        found["top_agreement"] = metrics.ratio([row.agreements for row in rows], counts)
    errors = {name: score.error for name, score in found.items() if score.error is not None}
    values = {name: score.value for name, score in found.items()}
    return Score(data, kind, len(rows), sum(counts), **values, errors=errors)
