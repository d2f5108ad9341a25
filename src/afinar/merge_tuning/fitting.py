"""Learning a merge's coefficients on several tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from afinar import optim
from afinar.data.store import Examples
from afinar.merge_tuning.learned_merge import LearnedMerge
from afinar.training.history import History
from afinar.training.loop import Validation, fit
from afinar.training.objective import Objective, batches

_MOST_CHECKS, _FEWEST_STEPS_BETWEEN = 8, 4
_PATIENCE = 3


@dataclass(frozen=True)
class Task:
    training: Examples
    held_out: Examples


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

    The loss is the mean over the tasks of each one's mean loss, so that a task does not count for
    more by having more rows or longer answers.
    """
    objective, streams = Objective(), [batches(task.training, batch_size, seed) for task in tasks]

    def loss(learned: LearnedMerge, batch: Sequence[Examples]) -> Iterator[torch.Tensor]:
        network = learned.network()
        for rows in batch:
            yield from (part / len(batch) for part in objective(network, rows))
        learned.pull_back()  # by now the loop has differentiated every part

    def held_out_loss(learned: LearnedMerge) -> float:
        return fmean(objective.validate(learned.network(), task.held_out) for task in tasks)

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
