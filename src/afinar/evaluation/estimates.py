"""Scores with their standard errors, from arrays with one entry for each row.

Rows, or windows of a text, are taken as independent. The tokens within one are not, so an error
that counted tokens would be too small. Each score is linearised in its rows (the delta method).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from afinar.checkpoint import Array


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


def _estimate(value: float, pulls: Array) -> Estimate:
    """`pulls` are how far each row moves the value. They sum to 0."""
    rows = len(pulls)
    error = math.sqrt(np.square(pulls).sum() * rows / (rows - 1)) if rows > 1 else None
    return Estimate(float(value), error)
