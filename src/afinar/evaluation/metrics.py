"""The table of metrics. Each is an estimate from the records of a file's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from afinar.evaluation import estimates
from afinar.evaluation.estimates import Estimate
from afinar.evaluation.records import RowScore, Score

Records = Sequence[RowScore]

_ALL = ("chat", "text", "classify")


@dataclass(frozen=True)
class Metric:
    heading: str
    format: str
    estimate: Callable[[Records], Estimate | None]
    """None where the records lack what it needs."""
    kinds: tuple[str, ...] = _ALL
    """The kinds of file that have it."""
    shown: tuple[str, ...] = _ALL
    """Those for which a table has room for it."""


def _per_target(rows: Records, totals: Sequence[float]) -> Estimate:
    return estimates.ratio(totals, [row.targets for row in rows])


def _loss(rows: Records) -> Estimate:
    return _per_target(rows, [row.loss for row in rows])


def _perplexity(rows: Records) -> Estimate:
    return estimates.perplexity(_loss(rows))


def _exact_match(rows: Records) -> Estimate | None:
    whole = [row.exact for row in rows if row.exact is not None]
    return estimates.mean(whole) if whole else None


def _accuracy(rows: Records) -> Estimate:
    return estimates.accuracy(*np.array([(row.predicted, row.label) for row in rows]).T)


def _f1(rows: Records) -> Estimate:
    return estimates.macro_f1(*np.array([(row.predicted, row.label) for row in rows]).T)


def _kl(rows: Records) -> Estimate | None:
    sums = [float(r.divergences.sum(dtype=np.float64)) for r in rows if r.divergences is not None]
    return _per_target(rows, sums) if sums else None


def _kl_p99(rows: Records) -> Estimate | None:
    divergences = [row.divergences for row in rows if row.divergences is not None]
    return estimates.quantile(divergences, 0.99) if divergences else None


def _top_agreement(rows: Records) -> Estimate | None:
    is_compared = rows[0].divergences is not None
    return _per_target(rows, [row.agreements for row in rows]) if is_compared else None


METRICS = {
    "perplexity": Metric("perplexity", ".2f", _perplexity, ("text",)),
    "exact_match": Metric("exact", ".1%", _exact_match, ("chat",)),
    "accuracy": Metric("accuracy", ".1%", _accuracy, ("classify",)),
    "f1": Metric("macro F1", ".3f", _f1, ("classify",)),
    "loss": Metric("loss", ".3f", _loss, shown=("chat",)),
    "kl": Metric("KL", ".4f", _kl),
    "kl_p99": Metric("99% KL", ".3f", _kl_p99),
    "top_agreement": Metric("same top", ".1%", _top_agreement),
}
"""In the order of a table's columns."""


def summarise(data: str, kind: str, rows: Records) -> Score:
    applying = {name: each.estimate(rows) for name, each in METRICS.items() if kind in each.kinds}
    found = {name: estimate for name, estimate in applying.items() if estimate}
    values = {name: estimate.value for name, estimate in found.items()}
    errors = {name: each.error for name, each in found.items() if each.error is not None}
    named = {name: value for name, value in values.items() if name in Score.__annotations__}
    targets = sum(row.targets for row in rows)
    return Score(data, kind, len(rows), targets, **named, errors=errors, metrics=values)
