"""How a batch is divided among the processes, and into micro-batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from afinar import distributed
from afinar.checkpoint import Array
from afinar.data.packing import MICRO_BATCH_TOKENS, micro_batches
from afinar.data.store import Groups

T = TypeVar("T")


@dataclass(frozen=True)
class Splitting:
    budget: int = MICRO_BATCH_TOKENS
    """Tokens in a micro-batch."""
    padded: bool = False
    """Whether its rows are padded to its longest, so that the budget must count padding."""
    lockstep: bool = False
    """Whether all processes must run equally many, as they must with sharded weights."""

    def own(self, batch: Groups) -> list[tuple[Array, bool]]:
        """The groups of each of this process's micro-batches, and whether it counts or only keeps
        the process in step."""
        lengths = batch.lengths
        shares = map(np.array, distributed.share_out(lengths.tolist(), distributed.count()))
        plans = [
            [own[run] for run in self._split(lengths[own])] if len(own) else [] for own in shares
        ]
        own = [(part, True) for part in plans[distributed.rank()]]
        if self.lockstep:
            own += [(np.array([lengths.argmin()]), False)] * (max(map(len, plans)) - len(own))
        return own

    def map(self, function: Callable[[Groups], T], batch: Groups) -> Iterator[tuple[Array, T]]:
        """The processes share out the micro-batches, and each gets the results of all."""
        own = self.own(batch)
        for turn in range(max(distributed.gather(len(own)))):
            found = []
            for indices, counts in own[turn : turn + 1]:
                found = [(indices, function(batch.select(indices)))] * counts
            for each in distributed.gather(found):
                yield from each

    def _split(self, lengths: Array) -> list[list[int]]:
        if not self.padded:
            return [list(run) for run in micro_batches(lengths, self.budget)]
        # Groups of like length, as many as fit the budget when each is as long as the longest.
        order, runs = lengths.argsort(kind="stable"), [list[int]()]
        for index, length in zip(order, lengths[order], strict=True):
            if runs[-1] and (len(runs[-1]) + 1) * length > self.budget:
                runs.append([])
            runs[-1].append(index)
        return runs
