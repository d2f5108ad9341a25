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


def pack(examples: Sequence[Example]) -> Pack:
    examples = list(examples)  # so that stored ones are read once
    if examples[0].label is not None:
        return _pack_whole(examples)
    shared = _shared_prefix(examples)
    # A row's last token is only a target: nothing is predicted from it.
    parts = [examples[0].tokens[:shared], *(example.tokens[shared:-1] for example in examples)]
    positions = [np.arange(shared), *(np.arange(shared, len(e.tokens) - 1) for e in examples)]
    predicts = np.concatenate([example.supervised[shared + 1 :] for example in examples])
    targets = np.concatenate([example.tokens[example.supervised] for example in examples])
    return Pack(
        tokens=torch.from_numpy(np.concatenate(parts)).long(),
        positions=torch.from_numpy(np.concatenate(positions)),
        bounds=list(itertools.accumulate(map(len, parts))),
        predictors=torch.from_numpy(shared + np.flatnonzero(predicts)),
        targets=torch.from_numpy(targets).long(),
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


def _shared_prefix(examples: Sequence[Example]) -> int:
    """How many first tokens all rows have in common, before any of them predicts an answer."""
    limit = min(int(example.supervised.argmax()) - 1 for example in examples)
    starts = np.stack([example.tokens[:limit] for example in examples])
    differing = np.flatnonzero((starts != starts[0]).any(axis=0))
    return int(differing[0]) if differing.size else limit
