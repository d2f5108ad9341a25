"""Loss and exact match on answers, both from one pass with no generation.

Greedy decoding writes an answer exactly when each of its tokens, the end token included, is the
likeliest one given those before it. A pass over the whole row shows that for every token at once.
"""

from collections.abc import Sequence

import torch

from afinar import progress
from afinar.data.examples import Example
from afinar.data.packing import pack, passes
from afinar.nn.network import Network


@torch.no_grad()
def score(network: Network, examples: Sequence[Example], label: str) -> tuple[float, float]:
    """The mean loss of an answer's token, and the share of rows that are answered exactly."""
    total, tokens, exact = 0.0, 0, 0
    with progress.task(label, len(examples), "rows") as task:
        for group in passes(examples):
            scores = network(pack(group))
            lengths = [int(example.supervised.sum()) for example in group]
            total += scores.losses.double().sum().item()
            tokens += sum(lengths)
            exact += sum(bool(hits.all()) for hits in scores.hits.split(lengths))
            task.advance(len(group))
    return total / tokens, exact / len(examples)
