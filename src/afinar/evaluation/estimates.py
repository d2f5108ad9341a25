"""Scores with their standard errors, from arrays with one entry for each row.

Rows, or windows of a text, are taken as independent. The tokens within one are not, so an error
that counted tokens would be too small. Each score is linearised in its rows (the delta method).
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from afinar.checkpoint import Array

_Z = 1.959964
_MOST_ENUMERATED = 14


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float | None
    """The standard error. A single row has none."""


def ratio(totals: ArrayLike, counts: ArrayLike) -> Estimate:
    """Σ totals / Σ counts, such as a token's mean loss from each row's sum and length."""
    totals, counts = np.asarray(totals, np.float64), np.asarray(counts, np.float64)
    value = totals.sum() / counts.sum()
    return _estimate(value, (totals - value * counts) / counts.sum())


def mean(values: ArrayLike) -> Estimate:
    return ratio(values, np.ones_like(values))


def accuracy(predicted: ArrayLike, labels: ArrayLike) -> Estimate:
    return mean(np.asarray(predicted) == np.asarray(labels))


def macro_f1(predicted: ArrayLike, labels: ArrayLike) -> Estimate:
    """The mean of 2·hits / (predictions + labels) over the classes that occur in either."""
    classes, ids = np.unique(np.stack([predicted, labels]), return_inverse=True)
    guesses, truths = ids.reshape(2, -1)
    hit = guesses == truths
    mentions = np.bincount(ids.ravel())
    f1 = 2 * np.bincount(truths, hit, len(classes)) / mentions
    pulls = (2 * hit - f1[truths]) / mentions[truths] - f1[guesses] / mentions[guesses]
    return _estimate(f1.mean(), pulls / len(classes))


def quantile(rows: Sequence[Array], share: float) -> Estimate:
    """A quantile of all the rows' values. Its error is Woodruff's: that of the share below it,
    carried through the quantile function."""
    values = np.concatenate(rows)
    value = float(np.quantile(values, share))
    spread = ratio([(row <= value).sum() for row in rows], [len(row) for row in rows]).error
    if spread is None:
        return Estimate(value, None)
    # A few rows may share the tail evenly by chance. They tell no more than independent values.
    spread = max(spread, math.sqrt(share * (1 - share) / len(values)))
    low, high = np.quantile(values, np.clip([share - spread, share + spread], 0, 1))
    return Estimate(value, float(high - low) / 2)


def perplexity(loss: Estimate) -> Estimate:
    value = math.exp(min(loss.value, 700))  # beyond which a float overflows
    return Estimate(value, None if loss.error is None else value * loss.error)


def interval(estimate: Estimate, rows: int, is_share: bool) -> tuple[float, float] | None:
    """At 95%. A share of rows gets Wilson's (1927), which has a width at 0% and 100% too."""
    value, error = estimate.value, estimate.error
    if is_share:
        middle = (value + _Z**2 / (2 * rows)) / (1 + _Z**2 / rows)
        reach = _Z * math.sqrt(rows * value * (1 - value) + _Z**2 / 4) / (rows + _Z**2)
        return max(0.0, min(value, middle - reach)), min(1.0, max(value, middle + reach))
    return None if error is None else (value - _Z * error, value + _Z * error)


def off_the_edge(share: Estimate, rows: int) -> Estimate:
    """Rows that all agree have no spread. The error then follows from the interval."""
    is_at_edge = share.error is not None and share.value in (0, 1)
    return Estimate(share.value, _Z / (rows + _Z**2)) if is_at_edge else share


def paired_p_value(differences: ArrayLike) -> float:
    """How often chance gives a sum this far from 0, if each row's sign could be either.

    For rights and wrongs that is McNemar's exact test. Many unequal differences sum about normally.
    """
    sizes = np.abs(found := np.asarray(differences, np.float64))
    sizes, total = sizes[sizes > 0], abs(found.sum())
    if len(sizes) and np.allclose(sizes, sizes[0], atol=0):
        fewer, count = int(min((found > 0).sum(), (found < 0).sum())), len(sizes)
        ways = itertools.accumulate(
            range(fewer), lambda n, k: n * (count - k) // (k + 1), initial=1
        )
        return min(1.0, 2 * sum(ways) / (1 << count))
    if len(sizes) <= _MOST_ENUMERATED:
        signs = np.array(list(itertools.product((-1, 1), repeat=len(sizes))))
        return float((np.abs(signs @ sizes) >= total * (1 - 1e-9)).mean())
    return math.erfc(total / math.sqrt(2 * np.square(sizes).sum()))


def _estimate(value: float, pulls: Array) -> Estimate:
    """`pulls` are how far each row moves the value. They sum to 0."""
    rows = len(pulls)
    error = math.sqrt(np.square(pulls).sum() * rows / (rows - 1)) if rows > 1 else None
    return Estimate(float(value), error)
