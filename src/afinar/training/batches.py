"""Rows as the loop takes them: a batch for each step, and its loss a micro-batch at a time."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from afinar import distributed, progress
from afinar.checkpoint import Array
from afinar.data.packing import MICRO_BATCH_TOKENS, micro_batches
from afinar.data.store import Groups
from afinar.errors import InputError
from afinar.nn.network import Network
from afinar.objectives.protocol import Loss, Objective
from afinar.wording import counted


def batches(groups: Groups, size: int, seed: int | None) -> Callable[[int], Groups]:
    """Epoch after epoch, each ending in its remainder. With no seed, in the file's order."""

    @functools.lru_cache(maxsize=1)
    def order(epoch: int) -> Array:
        indices = np.arange(len(groups))
        if seed is not None:
            np.random.default_rng([seed, epoch]).shuffle(indices)
        return indices

    def batch(step: int) -> Groups:
        epoch, place = divmod(step, -(-len(groups) // size))
        return groups.select(order(epoch)[place * size : (place + 1) * size])

    return batch


def hold_out(groups: Groups, share: float, seed: int) -> tuple[Groups, Groups]:
    rest, held_out = split_indices(len(groups), share, seed)
    return groups.select(rest), groups.select(held_out)


def split_indices(rows: int, share: float, seed: int) -> tuple[Array, Array]:
    """The rest, and a random share of at least one, each in the file's order."""
    count = max(1, round(share * rows))
    if count >= rows:
        raise InputError(f"Holding out {count} of {counted(rows, 'row')} leaves none to train on.")
    order = np.random.default_rng(seed).permutation(rows)
    return np.sort(order[count:]), np.sort(order[:count])


@dataclass(frozen=True)
class Splitting:
    """How a batch is divided among the processes, and into micro-batches."""

    budget: int = MICRO_BATCH_TOKENS
    """Tokens in a micro-batch."""
    padded: bool = False
    """Whether its rows are padded to its longest, so that the budget must count padding."""
    lockstep: bool = False
    """Whether all processes must run equally many, as they must with sharded weights."""

    def own(self, batch: Groups) -> list[tuple[Groups, bool]]:
        """This process's micro-batches, and whether each counts or only keeps it in step."""
        shares = distributed.share_out(batch.lengths.tolist(), distributed.count())
        plans = [self._split(batch.select(share)) if share else [] for share in shares]
        own = [(part, True) for part in plans[distributed.rank()]]
        if self.lockstep:
            shortest = batch.select([int(batch.lengths.argmin())])
            own += [(shortest, False)] * (max(map(len, plans)) - len(own))
        return own

    def _split(self, groups: Groups) -> list[Groups]:
        if not self.padded:
            return [groups.select(run) for run in micro_batches(groups.lengths, self.budget)]
        # Groups of like length, as many as fit the budget when each is as long as the longest.
        order, runs = groups.lengths.argsort(kind="stable"), [list[int]()]
        for index, length in zip(order, groups.lengths[order], strict=True):
            if runs[-1] and (len(runs[-1]) + 1) * length > self.budget:
                runs.append([])
            runs[-1].append(index)
        return [groups.select(run) for run in runs]


class BatchLoss:
    """An objective's mean over a batch, in parts that add up to it once processes are averaged."""

    def __init__(
        self, objective: Objective, network: Network, splitting: Splitting | None = None
    ) -> None:
        self._objective, self._sum = objective, objective.loss_for(network)
        self._splitting, self._device = splitting or Splitting(), network.compute.device

    def parts(self, batch: Groups) -> Iterator[Loss]:
        return self._parts(batch, self._splitting.own(batch))

    def validate(self, groups: Groups) -> Loss:
        own, names = self._splitting.own(groups), self._objective.metrics
        figures = [torch.zeros(1 + len(names), device=self._device)]
        with progress.task("Validating", len(own), "micro-batches") as task:
            for part in self._parts(groups, own):
                figures.append(torch.stack([part.value, *(part.metrics[name] for name in names)]))
                task.advance()
        value, *metrics = torch.stack(figures).cpu().double().sum(0)
        return Loss(value, dict(zip(names, metrics, strict=True)))

    def _parts(self, batch: Groups, own: list[tuple[Groups, bool]]) -> Iterator[Loss]:
        weight = distributed.count() / self._objective.terms(batch)
        for micro_batch, counts in own:
            yield self._sum(micro_batch) * (weight if counts else 0.0)
