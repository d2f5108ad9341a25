"""A network as it was at some moment, while it goes on training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from afinar.nn import sharding
from afinar.nn.network import Network
from afinar.nn.pack import Pack

Scorer = Callable[[Pack], Tensor]
"""The log-probability of each of a pack's targets, with no gradient."""


def as_it_is_now(network: Network) -> Scorer:
    """Keeps a copy of the trained weights alone, which for an adapter is next to nothing.

    They are swapped in place, so call the scorer before recording a gradient, not in between.
    """
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    copies = [sharding.local(parameter).clone() for parameter in trained]

    def swap() -> None:
        sharding.release(network)
        for weight, copy in zip(map(sharding.local, trained), copies, strict=True):
            held = weight.clone()
            weight.copy_(copy)
            copy.copy_(held)

    @contextmanager
    def swapped() -> Iterator[None]:
        was_training = network.training
        swap()
        try:
            with torch.no_grad():
                network.eval()
                yield
        finally:
            network.train(was_training)
            swap()

    def score(pack: Pack) -> Tensor:
        with swapped():
            return network.log_probs(network.hidden(pack), pack.targets)

    return score
