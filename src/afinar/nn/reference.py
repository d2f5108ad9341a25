"""A network as it was at some moment, while it goes on training."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from afinar.nn import sharding
from afinar.nn.network import Network


@contextmanager
def evaluating(network: Network) -> Iterator[None]:
    """With no dropout and no gradient."""
    was_training = network.training
    try:
        with torch.no_grad():
            network.eval()
            yield
    finally:
        network.train(was_training)


def as_it_is_now(network: Network) -> Callable[[], AbstractContextManager[None]]:
    """Gives a context in which the network is as it is now, and is `evaluating`.

    It keeps a copy of the trained weights alone, which for an adapter is next to nothing. They are
    swapped in place, so enter it before recording a gradient, not in between.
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
        swap()
        try:
            with evaluating(network):
                yield
        finally:
            swap()

    return swapped
