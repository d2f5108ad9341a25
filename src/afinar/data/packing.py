"""Packing examples end to end, so that no work goes to padding or to a repeated system prompt."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from afinar.checkpoint import Array
from afinar.data.store import Example
from afinar.nn.pack import Pack

MICRO_BATCH_TOKENS = 1024
"""Matrix multiplications on a CPU gain nothing from more, and memory grows."""


def micro_batches(lengths: Array, budget: int = MICRO_BATCH_TOKENS) -> list[range]:
    """Runs of consecutive rows of about equal size, of about `budget` tokens or fewer."""
    count = -(-lengths.sum() // budget)
    run_of = (np.cumsum(lengths) - lengths / 2) * count // lengths.sum()
    edges = [0, *(np.flatnonzero(np.diff(run_of)) + 1), len(lengths)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def pack(examples: Sequence[Example], sizes: Sequence[int] | Array | None = None) -> Pack:
    """With `sizes` they are in groups of so many, and what a group begins with is there once."""
    examples = list(examples)  # so that stored ones are read once
    if examples[0].label is not None:
        return _pack_whole(examples)
    shared = _common_length(examples)
    parts, starts, bounds = [examples[0].tokens[:shared]], [0], [shared]
    parents: list[int | None] = []

    def add(tokens: Array, start: int, parent: int | None) -> Array:
        """A row, and where its tokens are."""
        parts.append(tokens)
        starts.append(start)
        parents.append(parent)
        bounds.append(bounds[-1] + len(tokens))
        return np.arange(*bounds[-2:])

    predictors, rest = [], iter(examples)
    for size in [1] * len(examples) if sizes is None else sizes:
        group = list(itertools.islice(rest, size))
        places, parent = np.arange(shared), None
        common = _common_length(group)
        if size > 1 and common > shared:
            places = np.concatenate([places, add(group[0].tokens[shared:common], shared, None)])
            parent = len(parents) - 1
        for each in group:
            own = add(each.tokens[len(places) : -1], len(places), parent)
            predictors.append(np.concatenate([places, own])[each.supervised[1:]])
    positions = [start + np.arange(len(part)) for start, part in zip(starts, parts, strict=True)]
    targets = np.concatenate([example.tokens[example.supervised] for example in examples])
    return Pack(
        tokens=torch.from_numpy(np.concatenate(parts)).long(),
        positions=torch.from_numpy(np.concatenate(positions)),
        bounds=bounds,
        predictors=torch.from_numpy(np.concatenate(predictors)),
        targets=torch.from_numpy(targets).long(),
        parents=tuple(parents),
    )


def _pack_whole(examples: Sequence[Example]) -> Pack:
    """Rows to classify share nothing: in an encoder, a row's first tokens see its last."""
    bounds = [0, *itertools.accumulate(len(example.tokens) for example in examples)]
    types = [torch.arange(len(e.tokens)) >= (e.second or len(e.tokens)) for e in examples]
    return Pack(
        tokens=torch.from_numpy(np.concatenate([example.tokens for example in examples])).long(),
        positions=torch.cat([torch.arange(len(example.tokens)) for example in examples]),
        bounds=bounds,
        predictors=torch.tensor(bounds[1:]) - 1,
        targets=torch.tensor([example.label for example in examples]),
        token_types=torch.cat(types).long() if any(e.second for e in examples) else None,
    )


def _common_length(examples: Sequence[Example]) -> int:
    """How many first tokens they share. A last token is only a target, and each keeps one more."""
    limit = min(len(example.tokens) for example in examples) - 2
    starts = np.stack([example.tokens[:limit] for example in examples])
    differing = np.flatnonzero((starts != starts[0]).any(axis=0))
    return int(differing[0]) if differing.size else limit
