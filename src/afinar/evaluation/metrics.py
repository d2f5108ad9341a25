"""The table of metrics. Each judges answers, or is an estimate from a file's records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array
from afinar.evaluation import estimates, judges
from afinar.evaluation.estimates import Estimate
from afinar.evaluation.records import Judged, RowScore, Score

Records = Sequence[RowScore]

CHOICE = "choice"
"""The one metric whose answer is picked by likelihood, and not written."""

_ALL = ("chat", "text", "classify")


@dataclass(frozen=True)
class Metric:
    heading: str
    format: str
    estimate: Callable[[Records], Estimate | None] = lambda rows: None
    """From a file's records. None where they lack what it needs."""
    kinds: tuple[str, ...] = _ALL
    """The kinds of file that have it."""
    shown: tuple[str, ...] = _ALL
    """Those for which a table has room for it."""
    by_row: Callable[[Records], Array] | None = None
    """Each row's part of it, or of its logarithm, for a paired test."""
    judge: Callable[..., float] | None = None
    """For a metric that is asked for by name: what one answer scores."""

    @property
    def is_share(self) -> bool:
        return self.format.endswith("%")


def _judged(name: str, judge: Callable[..., float]) -> Metric:
    return Metric(name, ".1%", judge=judge)


def _loss_by_row(rows: Records) -> Array:
    return np.asarray(np.array([row.loss for row in rows]) / sum(row.targets for row in rows))


def _exact_by_row(rows: Records) -> Array:
    return np.array([np.nan if row.exact is None else row.exact for row in rows], np.float64)


def _kl_by_row(rows: Records) -> Array:
    return np.array(
        [np.sum(0 if r.divergences is None else r.divergences, dtype=float) for r in rows]
    )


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
    "match": _judged("match", judges.match),
    "contains": _judged("contains", judges.contains),
    "number": _judged("number", judges.number),
    CHOICE: _judged("choice", judges.same_choice),
    "json": _judged("JSON", judges.valid_json),
    "tool_call": _judged("tool call", judges.tool_call),
    "perplexity": Metric("perplexity", ".2f", _perplexity, ("text",), by_row=_loss_by_row),
    "exact_match": Metric("exact", ".1%", _exact_match, ("chat",), by_row=_exact_by_row),
    "accuracy": Metric("accuracy", ".1%", _accuracy, ("classify",), by_row=_exact_by_row),
    "f1": Metric("macro F1", ".3f", _f1, ("classify",)),
    "loss": Metric("loss", ".3f", _loss, shown=("chat",), by_row=_loss_by_row),
    "kl": Metric("KL", ".4f", _kl, by_row=_kl_by_row),
    "kl_p99": Metric("99% KL", ".3f", _kl_p99),
    "top_agreement": Metric("same top", ".1%", _top_agreement),
}
"""In the order of a table's columns."""


def metric_named(name: str) -> Metric:
    """One that is not in the table is the user's function."""
    return METRICS.get(name) or Metric(name.rpartition(":")[2], ".3f")


def shown_metrics(scores: Sequence[Score]) -> list[str]:
    """The columns of a table of one file's scores."""
    names = dict.fromkeys(name for score in scores for name in score.metrics)
    usual = [name for name, each in METRICS.items() if scores[0].kind in each.shown]
    return [name for name in (*(n for n in names if n not in METRICS), *usual) if name in names]


def summarise(data: str, kind: str, rows: Records, judged: Sequence[Judged] = ()) -> Score:
    found: dict[str, Estimate] = {}
    shares: dict[str, int] = {}  # how many rows each is a share of
    for name in judged[0].scores if judged else ():
        found[name] = estimates.mean(values := [row.scores[name] for row in judged])
        if set(values) <= {0, 1}:
            shares[name] = len(values)
    for name, metric in METRICS.items() if rows else ():
        if kind in metric.kinds and (estimate := metric.estimate(rows)):
            found[name] = estimate
            if metric.is_share and metric.by_row:
                shares[name] = int(np.isfinite(metric.by_row(rows)).sum())
            elif estimate.error == 0 and name in ("f1", "top_agreement"):
                shares[name] = len(rows)
    found |= {name: estimates.off_the_edge(found[name], count) for name, count in shares.items()}
    values_of = {name: estimate.value for name, estimate in found.items()}
    spans = {
        n: estimates.interval(each, shares.get(n, 0), n in shares) for n, each in found.items()
    }
    named = {name: value for name, value in values_of.items() if name in Score.__annotations__}
    return Score(
        data,
        kind,
        len(judged or rows),
        sum(row.targets for row in rows),
        **named,
        errors={name: each.error for name, each in found.items() if each.error is not None},
        metrics=values_of,
        intervals={name: span for name, span in spans.items() if span},
    )
