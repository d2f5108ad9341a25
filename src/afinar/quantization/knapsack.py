"""The multiple-choice knapsack: one option from each group, for the least loss within a size.

Taking the best gain for each byte in turn goes wrong around a large item, and an embedding may be
a third of a model. So this keeps the whole front of size against loss, thinned to a fixed count.
"""

from collections.abc import Sequence

import numpy as np

from afinar.checkpoint import Array

_STEPS = 4096


def solve(sizes: Sequence[Array], losses: Sequence[Array], capacity: int) -> list[int]:
    """Each group's pick. Its first option must have size 0. Sizes are summed exactly."""
    size, loss = np.zeros(1, np.int64), np.zeros(1)
    origins = []
    for own_sizes, own_losses in zip(sizes, losses, strict=True):
        size, loss = np.add.outer(own_sizes, size).ravel(), np.add.outer(own_losses, loss).ravel()
        kept = _front(size, loss, capacity)
        origins.append(np.divmod(kept, len(size) // len(own_sizes)))
        size, loss = size[kept], loss[kept]
    picks, state = [], len(size) - 1
    for options, states in reversed(origins):
        picks.append(int(options[state]))
        state = states[state]
    return picks[::-1]


def _front(size: Array, loss: Array, capacity: int) -> Array:
    """The states that fit and beat every smaller one, and of those the best in each step."""
    order = np.argsort(size, kind="stable")
    order = order[size[order] <= capacity]
    order = order[np.diff(np.minimum.accumulate(loss[order]), prepend=np.inf) < 0]
    steps = -(-size[order] * _STEPS // max(capacity, 1))
    kept: Array = order[np.diff(steps, append=_STEPS + 1) > 0]
    return kept
