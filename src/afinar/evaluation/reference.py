"""A reference model that runs once, however many models are compared with it.

Its logits are too large to keep: 300,000 tokens of a 49,152-token vocabulary are 59 GB. What its
head takes is about a hundredth of that, and gives the same logits again for one product.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from afinar.autograd.loss import chunks
from afinar.nn.decoder import Decoder
from afinar.nn.network import Network
from afinar.nn.pack import Pack

_ALWAYS_AFFORDABLE = 1 << 30


class Remembered:
    """A decoder's head, and its input for each pack that the decoder has run."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder: Decoder | None = decoder
        """To be dropped once it has run every pack."""
        self._head, self._device = decoder.head, decoder.compute.device
        self._features: dict[bytes, Tensor] = {}

    def logits(self, pack: Pack) -> Iterator[Tensor]:
        key = torch.cat([pack.tokens, pack.positions, pack.predictors]).numpy().tobytes()
        if self.decoder:
            self._features[key] = self.decoder.features(pack).cpu()
        parts = chunks(self._features[key].to(self._device), self._head.outputs)
        return (self._head.forward(part).float() for part in parts)


def remembered(network: Network, targets: int, parameters: int) -> Remembered | None:
    """None where the head is not ours to split off, or its inputs would outweigh the model."""
    if not isinstance(network, Decoder):
        return None
    values, itemsize = targets * network.config.hidden_size, network.compute.activations.itemsize
    return Remembered(network) if values <= max(parameters, _ALWAYS_AFFORDABLE / itemsize) else None
