"""Learning a merge's coefficients on several tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch

from afinar import optim
from afinar.data.store import Groups
from afinar.merge_tuning.learned_merge import LearnedMerge
from afinar.objectives.supervised import supervised_batch
from afinar.training.batches import BatchLoss, batches
from afinar.training.history import History
from afinar.training.loop import Validation, fit

_MOST_CHECKS, _FEWEST_STEPS_BETWEEN = 8, 4
_PATIENCE = 3


@dataclass(frozen=True)
class Task:
    training: Groups
    held_out: Groups
    weight: float = 1.0


def fit_merge(
    learned: LearnedMerge,
    tasks: Sequence[Task],
    *,
    steps: int,
    batch_size: int,
    lr: float,
    seed: int,
) -> History:
    """Leaves the merge at the coefficients that did best on the held-out rows.

    The loss is the weighted mean of the tasks' mean losses, so that a task does not count for
    more by having more rows or longer answers.
    """
    network = learned.network()
    summed, supervised = BatchLoss(network.compute.device), partial(supervised_batch, network)
    streams = [batches(task.training, batch_size, seed) for task in tasks]
    weights = [task.weight for task in tasks]

    def loss(learned: LearnedMerge, batch: Sequence[Groups]) -> Iterator[torch.Tensor]:
        learned.network()  # writes the coefficients into it
        for rows, weight in zip(batch, weights, strict=True):
            yield from (p.value * weight / sum(weights) for p in summed.parts(supervised(rows)))
        learned.pull_back()  # by now the loop has differentiated every part

    def held_out_loss(learned: LearnedMerge) -> float:
        learned.network()
        losses = [summed.validate(supervised(task.held_out)).value for task in tasks]
        return fmean(map(float, losses), weights)

    every = max(_FEWEST_STEPS_BETWEEN, steps // _MOST_CHECKS)
    return fit(
        learned,
        lambda step: [stream(step) for stream in streams],
        loss,
        optimizer=optim.optimizer("adam", learned, lr=lr),
        steps=steps,
        schedule=optim.warmup_cosine(lr, lr / 10, 0, steps),
        seed=seed,
        validation=Validation(held_out_loss, every=every, patience=_PATIENCE, keep_best=True),
        scale_loss=learned.network().compute.name == "float16",
        count_tokens=lambda batch: sum(int(rows.lengths.sum()) for rows in batch),
    )
