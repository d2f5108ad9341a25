"""Whether two models differ by more than noise, on the same rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array
from afinar.evaluation.estimates import paired_p_value
from afinar.evaluation.metrics import metric_named, shown_metrics
from afinar.evaluation.records import Comparison, Judged, RowScore, Score

_SIGNIFICANT = 0.05


@dataclass(frozen=True)
class Outcome:
    """One model on one file."""

    model: str
    score: Score
    rows: Sequence[RowScore]
    judged: Sequence[Judged]

    def by_row(self, name: str) -> Array | None:
        if self.judged and name in self.judged[0].scores:
            return np.array([row.scores[name] for row in self.judged])
        split = metric_named(name).by_row
        return split(self.rows) if split and name in self.score.metrics else None


def comparisons(outcomes: Sequence[Outcome]) -> Iterator[Comparison]:
    """Each model against the first that has the metric."""
    for name in shown_metrics([outcome.score for outcome in outcomes]):
        parts = [(each, found) for each in outcomes if (found := each.by_row(name)) is not None]
        for outcome, values in parts[1:]:
            first, base = parts[0]
            if len(values) == len(base) and _same_windows(first, outcome):
                p_value = paired_p_value(np.nan_to_num(values - base))
                yield Comparison(
                    data=first.score.data,
                    metric=name,
                    model=outcome.model,
                    baseline=first.model,
                    difference=outcome.score.metrics[name] - first.score.metrics[name],
                    p_value=p_value,
                    significant=p_value < _SIGNIFICANT,
                )


def _same_windows(first: Outcome, second: Outcome) -> bool:
    """Two tokenizers cut a text at different places."""
    return first.score.kind != "text" or first.score.targets == second.score.targets
