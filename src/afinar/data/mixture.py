"""Several sources as one run's rows, each counting as often as its weight says."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array
from afinar.data.store import Groups


@dataclass(frozen=True)
class Mixture:
    groups: Groups
    """Each row once, source after source."""
    sources: Array
    """The index of each row's source."""
    weights: Sequence[float]

    @staticmethod
    def of(parts: Sequence[Groups], weights: Sequence[float] | None) -> "Mixture":
        sources = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return Mixture(Groups.joined(parts), sources, weights or [1.0] * len(parts))

    def select(self, indices: Array) -> "Mixture":
        return Mixture(self.groups.select(indices), self.sources[indices], self.weights)

    def epoch(self, seed: int) -> Array:
        """The indices of its rows. A weight of 2.5 takes all twice, and a random half once more."""
        chosen, random = [], np.random.default_rng(seed)
        for source, weight in enumerate(self.weights):
            own = np.flatnonzero(self.sources == source)
            count = max(1, round(weight * len(own))) if len(own) else 0
            chosen.append(np.sort(np.resize(random.permutation(own), count)))
        return np.concatenate(chosen)


def packed(groups: Groups, length: int) -> Groups:
    """Short texts as rows of up to `length` tokens. Each stays a sequence, and sees no other."""
    sizes, room = [], 0
    for tokens in groups.examples.lengths.tolist():
        if tokens > room:
            sizes.append(0)
            room = length
        sizes[-1] += 1
        room -= tokens
    return Groups(groups.examples, np.array(sizes, np.int32))


def digests(groups: Groups) -> Array:
    """64 bits for each row, which are equal where all that training sees of two rows is."""
    found = (int(group.fingerprint[:16], 16) for group in groups)
    return np.fromiter(found, np.uint64, len(groups))
