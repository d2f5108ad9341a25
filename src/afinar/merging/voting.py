"""Combining what several models predict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from afinar.checkpoint import Array
from afinar.errors import InputError, choose
from afinar.wording import counted

Voting = Literal["average", "weighted", "majority", "soft"]

_TIE = 1e-9  # of the total weight: 0.1 + 0.2 ties with 0.3
_SUM_TOLERANCE = 1e-2  # probabilities may have been rounded, or be bfloat16


def vote(
    predictions: Sequence[ArrayLike] | Array,
    *,
    voting: Voting = "weighted",
    weights: ArrayLike | None = None,
    normalize: bool = True,
) -> Array:
    """Combine one array for each model, all of one shape, into an array of that shape.

    `average` and `weighted` give the mean of any scores, and `soft` that of probabilities, with
    classes along the last axis. `majority` gives the label with the most weight; of labels that
    tie, the one that the earliest model chose. Weights are divided by their sum, unless
    `normalize` is false.

    >>> vote([[1.0, 2.0], [3.0, 6.0]], weights=[3, 1])
    array([1.5, 3. ])
    >>> vote([["cat", "dog"], ["dog", "dog"], ["dog", "fox"]], voting="majority")
    array(['dog', 'dog'], dtype='<U3')
    """
    stacked = _stacked(predictions)
    shares = vote_weights(voting, weights, normalize, len(stacked))
    return _RULES[voting].combine(stacked, shares)


def vote_weights(voting: str, weights: ArrayLike | None, normalize: bool, models: int) -> Array:
    """Each model's weight as the vote uses it."""
    rule = choose(_RULES, voting, "voting")
    if weights is not None and not rule.takes_weights:
        raise InputError(f"{voting} voting takes no weights. Use weighted.")
    if not (normalize or rule.any_weights):
        raise InputError(f"{voting} voting always normalizes its weights. Use weighted.")
    if np.iterable(weights) and any(map(np.iterable, weights)):
        raise InputError("The weights should be one number for each model.")
    shares = np.ones(models) if weights is None else _numbers(np.asarray(weights), "The weights")
    if shares.shape != (models,):
        raise InputError(
            f"There {'is' if models == 1 else 'are'} {counted(models, 'model')} and "
            f"{counted(shares.size, 'weight')}; each needs one."
        )
    if shares.min() < 0 and not rule.any_weights:
        raise InputError(f"{voting} voting takes no negative weights.")
    if normalize and shares.sum() <= _TIE * np.abs(shares).sum():
        raise InputError("The weights cannot be normalized: their sum must be above 0.")
    return shares / shares.sum() if normalize else shares


def _weighted(scores: Array, weights: Array) -> Array:
    return np.tensordot(weights, _numbers(scores, "The predictions"), axes=1)


def _soft(probabilities: Array, weights: Array) -> Array:
    values = _numbers(probabilities, "The predictions")
    if values.ndim < 2 or (values < 0).any() or (abs(values.sum(-1) - 1) > _SUM_TOLERANCE).any():
        raise InputError(
            "soft voting needs probabilities that sum to 1 along the last axis. Take the softmax "
            "of logits first, or use weighted."
        )
    return _weighted(values, weights)


def _majority(labels: Array, weights: Array) -> Array:
    if labels.dtype.kind == "f" and (labels != labels.round()).any():
        raise InputError(
            "majority voting needs labels, and these are not whole numbers. Take the argmax of "
            "scores first, or use soft."
        )
    labels, weights = labels[weights > 0], weights[weights > 0]
    # [models, ...]: the weight behind each model's own choice
    support = np.stack([np.tensordot(weights, labels == own, axes=1) for own in labels])
    earliest = (support >= support.max(axis=0) - _TIE).argmax(axis=0)
    return np.asarray(np.take_along_axis(labels, earliest[None], axis=0)[0])


@dataclass(frozen=True)
class _Rule:
    combine: Callable[[Array, Array], Array]
    takes_weights: bool = True
    any_weights: bool = False
    """Whether they may be negative, or have another sum than 1."""


_RULES = {
    "average": _Rule(_weighted, takes_weights=False),
    "weighted": _Rule(_weighted, any_weights=True),
    "majority": _Rule(_majority),
    "soft": _Rule(_soft),
}


def _stacked(predictions: Sequence[ArrayLike] | Array) -> Array:
    try:
        arrays = [np.asarray(each) for each in predictions]
    except (TypeError, ValueError) as error:
        raise InputError(f"The predictions should be one array for each model: {error}") from None
    if not arrays:
        raise InputError("There are no predictions to vote on.")
    if len({array.shape for array in arrays}) > 1:
        shapes = ", ".join(str(list(array.shape)) for array in arrays)
        raise InputError(f"The models' predictions differ in shape: {shapes}.")
    if len({isinstance(array.flat[0], str) for array in arrays if array.size}) > 1:
        raise InputError("Some models' predictions are text and others' are numbers.")
    return np.stack(arrays)


def _numbers(values: Array, what: str) -> Array:
    if not np.can_cast(values.dtype, np.float64):
        raise InputError(f"{what} should be numbers. Only majority voting is on labels.")
    values = values.astype(np.float64, copy=False)
    if count := np.count_nonzero(~np.isfinite(values)):
        raise InputError(f"{what} have {counted(int(count), 'NaN or infinite value')}.")
    return values
