"""Every score from one pass over the rows, with a chunk of logits in memory at a time.

Exact match needs no generation. Greedy decoding writes an answer exactly when each of its tokens,
the end token included, is the likeliest one given those before it, and a pass shows that at once.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from afinar import distributed, progress
from afinar.checkpoint import Array
from afinar.checkpoint.heap import keeping_freed_memory
from afinar.data.packing import MICRO_BATCH_TOKENS, micro_batches, pack
from afinar.data.store import Example, Examples
from afinar.errors import AfinarError
from afinar.evaluation.records import RowScore
from afinar.kernels.devices import send
from afinar.nn.network import Network
from afinar.nn.pack import Pack

_GPU_TOKENS = 16_384
"""The host waits for each micro-batch's scores, and the GPU then waits for the next."""

Predictor = Callable[[Pack], Iterator[Tensor]]
"""Gives float32 [targets, choices], in chunks whose sizes follow from that shape."""


def predictor(network: Network) -> Predictor:
    return lambda pack: network.logits(network.hidden(pack))


@torch.no_grad()
def score(
    model: Predictor,
    examples: Examples,
    label: str,
    device: torch.device,
    reference: Predictor | None = None,
) -> list[RowScore]:
    """Several processes share out whole micro-batches, and so get just what one process would."""
    size = MICRO_BATCH_TOKENS if device.type == "cpu" else _GPU_TOKENS
    groups, done = [examples.select(run) for run in micro_batches(examples.lengths, size)], {}
    costs = [int(group.lengths.sum()) for group in groups]
    own = distributed.share_out(costs, distributed.count())[distributed.rank()]
    with keeping_freed_memory(), progress.task(label, sum(costs[i] for i in own), "tokens") as task:
        for index in own:
            done[index] = list(_by_row(model, reference, groups[index]))
            if not all(math.isfinite(row.loss) for row in done[index]):
                raise AfinarError(f"{label}: the loss is not finite. Is --dtype too narrow for it?")
            task.advance(costs[index])
    gathered = ChainMap(*distributed.gather(done))
    return [row for index in range(len(groups)) for row in gathered[index]]


def _by_row(
    model: Predictor, reference: Predictor | None, group: Sequence[Example]
) -> Iterator[RowScore]:
    packed, stop = pack(group), 0
    losses, choices, *compared = _by_target(model, reference, packed)
    hits = choices == packed.targets.numpy()
    for example in group:
        own = slice(stop, stop := stop + example.targets)
        yield RowScore(
            loss=float(losses[own].sum(dtype=np.float64)),
            targets=example.targets,
            exact=None if example.cut else bool(hits[own].all()),
            label=example.label,
            predicted=None if example.label is None else int(choices[own.start]),
            divergences=compared[0][own] if compared else None,
            agreements=int((compared[1][own] == choices[own]).sum()) if compared else 0,
        )


def _by_target(model: Predictor, reference: Predictor | None, packed: Pack) -> list[Array]:
    """Each target's loss and likeliest choice; then the KL from a reference, and its choice."""
    others = reference(packed) if reference else None
    chunks, stop = [], 0
    for logits in model(packed):
        targets = send(packed.targets[stop : (stop := stop + len(logits)), None], logits.device)
        ours = logits.log_softmax(1)
        found = [-ours.gather(1, targets).ravel(), logits.max(1).indices]
        if others:
            theirs = next(others).log_softmax(1)
            divergences = torch.sub(theirs, ours, out=ours).mul_(theirs.exp()).sum(1)
            found += [divergences.clamp_min(0), theirs.max(1).indices]  # below 0 only by rounding
        chunks.append(found)
    return [torch.cat(column).cpu().numpy() for column in zip(*chunks, strict=True)]
