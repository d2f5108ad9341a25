import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

from afinar.evaluation import estimates


def bootstrap(statistic, rows):
    rng = np.random.default_rng(1)
    return np.std([statistic(rng.integers(rows, size=rows)) for _ in range(300)])


def test_accuracy_and_f1_equal_scikit_learn_and_their_errors_a_bootstrap():
    rng = np.random.default_rng(0)
    labels = rng.choice(["a", "b", "c"], 400, p=[0.6, 0.3, 0.1])
    predicted = np.where(rng.random(400) < 0.6, labels, rng.choice(["a", "b", "c", "d"], 400))

    right = accuracy_score(labels, predicted)
    accuracy = estimates.accuracy(predicted, labels)
    assert accuracy.value == pytest.approx(right)
    assert accuracy.error == pytest.approx(np.sqrt(right * (1 - right) / 399))

    f1 = estimates.macro_f1(predicted, labels)
    assert f1.value == pytest.approx(f1_score(labels, predicted, average="macro"))
    spread = bootstrap(lambda rows: estimates.macro_f1(predicted[rows], labels[rows]).value, 400)
    assert f1.error == pytest.approx(spread, rel=0.15)


def test_errors_count_rows_and_not_their_correlated_tokens():
    rng = np.random.default_rng(0)
    rows = [level + rng.normal(0, 0.1, rng.integers(5, 50)) for level in rng.normal(3, 1, 600)]
    totals, counts = np.array([[row.sum(), len(row)] for row in rows]).T

    loss = estimates.ratio(totals, counts)
    assert loss.value == pytest.approx(np.concatenate(rows).mean())
    spread = bootstrap(lambda drawn: totals[drawn].sum() / counts[drawn].sum(), 600)
    assert loss.error == pytest.approx(spread, rel=0.15)
    spread = bootstrap(lambda drawn: np.exp(totals[drawn].sum() / counts[drawn].sum()), 600)
    assert estimates.perplexity(loss).error == pytest.approx(spread, rel=0.15)

    spread = bootstrap(lambda drawn: np.quantile(np.hstack([rows[i] for i in drawn]), 0.9), 600)
    assert estimates.quantile(rows, 0.9).error == pytest.approx(spread, rel=0.3)


def test_one_row_has_no_error():
    assert estimates.ratio([6.0], [3]) == estimates.Estimate(2.0, None)
    assert estimates.quantile([np.arange(101.0)], 0.99) == estimates.Estimate(99.0, None)


def test_a_quantile_is_no_surer_than_from_independent_values():
    interleaved = [np.arange(start, 400, 4) / 400 for start in range(4)]
    assert estimates.quantile(interleaved, 0.5).error == pytest.approx(0.5 / 400**0.5, rel=0.01)
