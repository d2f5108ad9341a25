import doctest

import numpy as np
import pytest
from sklearn.ensemble import VotingClassifier, VotingRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from afinar import InputError, vote
from afinar.merging import voting

WEIGHTS = [1.0, 2.1, 0.4, 1.9]  # no two sets of them have the same sum
X = np.random.default_rng(0).normal(size=(200, 3))
Y = np.random.default_rng(1).integers(4, size=200)


def trees(kind):
    return [(str(depth), kind(max_depth=depth, random_state=0)) for depth in (1, 2, 3, 5)]


@pytest.mark.parametrize(("name", "weights"), [("average", None), ("weighted", WEIGHTS)])
def test_means_are_scikit_learns(name, weights):
    peer = VotingRegressor(trees(DecisionTreeRegressor), weights=weights).fit(X, Y)
    found = vote([tree.predict(X) for tree in peer.estimators_], voting=name, weights=weights)
    np.testing.assert_allclose(found, peer.predict(X))


def test_majority_and_soft_are_scikit_learns():
    peer = VotingClassifier(trees(DecisionTreeClassifier), weights=WEIGHTS).fit(X, Y)
    labels = [tree.predict(X) for tree in peer.estimators_]
    assert (vote(labels, voting="majority", weights=WEIGHTS) == peer.predict(X)).all()
    shares = [tree.predict_proba(X) for tree in peer.estimators_]
    expected = peer.set_params(voting="soft").predict_proba(X)
    np.testing.assert_allclose(vote(shares, voting="soft", weights=WEIGHTS), expected)


def test_weights_are_normalized_unless_told_otherwise():
    assert vote([1, 3], weights=[3, 1]) == 1.5
    assert vote([1, 3], weights=[3, -2], normalize=False) == -3


@pytest.mark.parametrize(
    ("labels", "weights", "winner"),
    [
        ("ba", None, "b"),
        ("cbaab", None, "b"),
        ("baa", [0.3, 0.1, 0.2], "b"),
        ("aba", [0, 1, 1], "b"),
    ],
)
def test_a_tie_goes_to_the_earliest_model_that_has_a_say(labels, weights, winner):
    assert vote(list(labels), voting="majority", weights=weights) == winner


@pytest.mark.parametrize(
    ("predictions", "options", "cause"),
    [
        ([], {}, "no predictions"),
        ([[1, 2], [1]], {}, r"differ in shape: \[2\], \[1\]"),
        ([[1], [np.nan]], {}, "1 NaN"),
        (["1", "2"], {}, "should be numbers"),
        ([1, 2], {"weights": [1]}, "2 models and 1 weight;"),
        ([1, 2], {"weights": [[1, 2], [3]]}, "one number for each model"),
        ([1, 2], {"weights": [1, -1]}, "sum must be above 0"),
        ([1, 2], {"voting": "average", "weights": [1, 2]}, "takes no weights"),
        ([1, 2], {"voting": "majority", "normalize": False}, "always normalizes"),
        ([1, 2], {"voting": "majority", "weights": [2, -1]}, "no negative"),
        ([1, "1"], {"voting": "majority"}, "text and others' are numbers"),
        ([[0.3, 0.7]], {"voting": "majority"}, "needs labels"),
        ([[2.0, -1.0]], {"voting": "soft"}, "needs probabilities"),
        ([1], {"voting": "sofft"}, "Did you mean 'soft'"),
    ],
)
def test_bad_input(predictions, options, cause):
    with pytest.raises(InputError, match=cause):
        vote(predictions, **options)


def test_the_docstrings_example():
    assert doctest.testmod(voting) == (0, 2)
