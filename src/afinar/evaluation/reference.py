"""A reference model that runs once, however many models are compared with it.

Its logits are too large to keep: 300,000 tokens of a 49,152-token vocabulary are 59 GB. Its hidden
states are about a hundredth of that, and give the same logits again for one matrix multiplication.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from afinar.nn.network import Network
from afinar.nn.pack import Pack

_ALWAYS_AFFORDABLE = 1 << 30


class Remembered:
    """A network's head, and its input for each pack that the network has run."""

    def __init__(self, network: Network) -> None:
        self.network: Network | None = network
        """To be dropped once it has run every pack."""
        self._head, self._device = network.head, network.compute.device
        self._hidden: dict[bytes, Tensor] = {}

    def __call__(self, pack: Pack) -> Iterator[Tensor]:
        key = torch.cat([pack.tokens, pack.positions, pack.predictors]).numpy().tobytes()
        if self.network:
            self._hidden[key] = self.network.hidden(pack).cpu()
        return self._head.logits(self._hidden[key].to(self._device))


def remembered(network: Network, targets: int, parameters: int) -> Remembered | None:
    """None where the hidden states would outweigh the model."""
    values, itemsize = targets * network.head.inputs, network.compute.activations.itemsize
    return Remembered(network) if values <= max(parameters, _ALWAYS_AFFORDABLE / itemsize) else None
