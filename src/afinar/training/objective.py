"""Examples as the loop takes them: a batch for each step, and its loss a pass at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from afinar import distributed, progress
from afinar.checkpoint import Array
from afinar.data.packing import PASS_TOKENS, pack, passes
from afinar.data.store import Example, Examples
from afinar.errors import InputError
from afinar.nn.network import Network


def batches(examples: Examples, size: int, seed: int | None) -> Callable[[int], Examples]:
    """Epoch after epoch, each ending in its remainder. With no seed, in the file's order."""

    @functools.lru_cache(maxsize=1)
    def order(epoch: int) -> Array:
        indices = np.arange(len(examples))
        if seed is not None:
            np.random.default_rng([seed, epoch]).shuffle(indices)
        return indices

    def batch(step: int) -> Examples:
        epoch, place = divmod(step, -(-len(examples) // size))
        return examples.select(order(epoch)[place * size : (place + 1) * size])

    return batch


def hold_out(examples: Examples, share: float, seed: int) -> tuple[Examples, Examples]:
    """The rest, and a random share of at least one, each in the file's order."""
    count = max(1, round(share * len(examples)))
    if count >= len(examples):
        raise InputError(f"Holding out {count} of {len(examples)} rows leaves none to train on.")
    order = np.random.default_rng(seed).permutation(len(examples))
    return examples.select(np.sort(order[count:])), examples.select(np.sort(order[:count]))


@dataclass(frozen=True)
class Objective:
    """The mean loss of a supervised token, with the rows shared out among the processes.

    Every pass divides by the whole batch's count, so the way that it is split does not matter.
    """

    budget: int = PASS_TOKENS
    """Tokens in a pass."""
    lockstep: bool = False
    """Whether all processes must make equally many passes, as they must with sharded weights."""
    padded: bool = False
    """Whether a pass's rows are padded to its longest, so that the budget must count padding."""

    def __call__(self, network: Network, batch: Examples) -> Iterator[Tensor]:
        for group, weight in self._passes(batch):
            yield network(pack(group)).total * weight

    def validate(self, network: Network, examples: Examples) -> float:
        own, parts = self._passes(examples), [torch.zeros((), device=network.compute.device)]
        with progress.task("Validating", len(own), "passes") as task:
            for group, weight in own:
                parts.append(network(pack(group)).total * weight)
                task.advance()
        return sum(torch.stack(parts).tolist())

    def _passes(self, examples: Examples) -> list[tuple[Sequence[Example], float]]:
        """This process's passes, each with the weight of its summed loss."""
        split = _padded_passes if self.padded else passes
        shares = distributed.share_out(examples.lengths.tolist(), distributed.count())
        plans = [list(split(examples.select(s), self.budget)) if s else [] for s in shares]
        weight = len(shares) / int(examples.targets.sum())  # the loop averages over processes
        own = [(group, weight) for group in plans[distributed.rank()]]
        if self.lockstep:
            shortest = examples.select([int(examples.lengths.argmin())])
            own += [(shortest, 0.0)] * (max(map(len, plans)) - len(own))
        return own


def _padded_passes(examples: Examples, budget: int) -> Iterator[Sequence[Example]]:
    """Rows of like length, as many as fit the budget when each is as long as the longest."""
    examples, start = examples.select(examples.lengths.argsort(kind="stable")), 0
    for index, length in enumerate(examples.lengths.tolist()):
        if index > start and (index + 1 - start) * length > budget:
            yield examples[start:index]
            start = index
    yield examples[start:]
