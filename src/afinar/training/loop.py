"""The training loop."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from afinar import progress
from afinar.checkpoint.heap import keeping_freed_memory
from afinar.data.examples import Example
from afinar.data.packing import PASS_TOKENS, pack, passes
from afinar.errors import AfinarError
from afinar.nn.network import Network
from afinar.optim import Scheduler

Batch = Sequence[Example]


@dataclass(frozen=True)
class History:
    losses: list[float]
    """Each step's mean loss for a supervised token."""
    tokens: int
    seconds: float


def batches(examples: Sequence[Example], size: int, seed: int | None) -> Iterator[Batch]:
    """Epoch after epoch, each ending in its remainder. With no seed, in the file's order."""
    for epoch in itertools.count():
        order = np.arange(len(examples))
        if seed is not None:
            np.random.default_rng([seed, epoch]).shuffle(order)
        for start in range(0, len(order), size):
            yield [examples[index] for index in order[start : start + size]]


def accumulate_gradient(network: Network, batch: Batch, budget: int = PASS_TOKENS) -> float:
    """Add the gradient of the batch's mean loss, and return that loss.

    Every pass divides by the whole batch's count, so the split into passes does not matter.
    """
    supervised = sum(int(example.supervised.sum()) for example in batch)
    loss = 0.0
    for group in passes(batch, budget):
        share = network(pack(group)).total / supervised
        share.backward()
        loss += share.item()
    return loss


def fit(
    network: Network,
    optimizer: torch.optim.Optimizer,
    scheduler: Scheduler,
    stream: Iterator[Batch],
    steps: int,
    max_grad_norm: float,
) -> History:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    losses, tokens, started = [], 0, time.perf_counter()
    with keeping_freed_memory(), progress.task("Training", steps, "steps") as task:
        for step, batch in enumerate(itertools.islice(stream, steps), 1):
            loss = accumulate_gradient(network, batch)
            norm = torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True)
            if not math.isfinite(loss + norm.item()):
                raise AfinarError(
                    f"At step {step} the loss is {loss:.4g} and the gradient's norm {norm:.4g}, so "
                    "training stopped and nothing was written. Try a lower --lr."
                )
            scheduler.apply(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            losses.append(loss)
            tokens += sum(len(example.tokens) for example in batch)
            rate = tokens / (time.perf_counter() - started)
            task.advance(detail=f"loss {loss:.3f}, {rate:.0f} tokens/s")
    return History(losses, tokens, time.perf_counter() - started)
