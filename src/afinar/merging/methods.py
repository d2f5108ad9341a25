"""The merge methods: a row each, with the parameters that it reads and their defaults."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from afinar.checkpoint import Reader
from afinar.merging import sparsifiers, task_vectors
from afinar.merging.operands import Operands, Parameters, weighted_sum


@dataclass(frozen=True)
class Method:
    merge: Callable[[Operands], Reader]
    base: Literal["required", "optional", "unused"]
    own: Parameters = field(default_factory=dict)
    """Parameters that each model has for itself."""
    shared: Parameters = field(default_factory=dict)
    fewest: int = 1
    """The fewest and most models that it takes, besides the base."""
    most: float = math.inf


def _linear(operands: Operands) -> Reader:
    weights = operands.weights
    if operands.shared["normalize"]:
        weights /= weights.sum()
    return weighted_sum(operands.models, lambda: weights)


def _task_vectors(
    sparsify: sparsifiers.Sparsifier, *, elect: bool, normalize: bool, **own: float
) -> Method:
    merge = partial(task_vectors.merge, sparsify=sparsify, elect=elect)
    return Method(
        merge, "required", {"weight": 1.0, **own}, {"normalize": normalize, "lambda": 1.0}
    )


METHODS = {
    "linear": Method(_linear, "unused", {"weight": 1.0}, {"normalize": True}, fewest=2),
    "task_arithmetic": _task_vectors(sparsifiers.keep_all, elect=False, normalize=False),
    "ties": _task_vectors(sparsifiers.keep_largest, elect=True, normalize=True, density=0.2),
}
