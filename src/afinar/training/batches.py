"""Rows as the loop takes them: a batch for each step, and its loss a micro-batch at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from afinar import distributed, progress
from afinar.checkpoint import Array
from afinar.data.splitting import Splitting
from afinar.data.store import Groups
from afinar.errors import InputError
from afinar.objectives.protocol import Batch, Loss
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
class BatchLoss:
    """A batch's loss and metrics, in parts that add up to them once processes are averaged."""

    device: torch.device
    splitting: Splitting = field(default_factory=Splitting)
    metrics: Sequence[str] = ()

    def parts(self, batch: Batch) -> Iterator[Loss]:
        return self._parts(batch, self.splitting.own(batch.groups))

    def validate(self, batch: Batch) -> Loss:
        own, figures = self.splitting.own(batch.groups), [self._zeros()]
        with progress.task("Validating", len(own) + bool(batch.known), "micro-batches") as task:
            for part in self._parts(batch, own):
                figures.append(
                    torch.stack([part.value, *(part.metrics[name] for name in self.metrics)])
                )
                task.advance()
        value, *metrics = torch.stack(figures).cpu().double().sum(0)
        return Loss(value, dict(zip(self.metrics, metrics, strict=True)))

    def _parts(self, batch: Batch, own: list[tuple[Array, bool]]) -> Iterator[Loss]:
        absent = dict(zip(self.metrics, self._zeros(), strict=False))
        if batch.known:
            known = {
                name: torch.tensor(float(x), device=self.device) for name, x in batch.known.items()
            }
            yield Loss(known.pop("loss", self._zeros()[0]).requires_grad_(), absent | known)
        for indices, counts in own:
            part = batch.loss(indices) * (distributed.count() * counts)
            yield Loss(part.value, {**absent, **part.metrics})

    def _zeros(self) -> torch.Tensor:
        return torch.zeros(1 + len(self.metrics), device=self.device)
