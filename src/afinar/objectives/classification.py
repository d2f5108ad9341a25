"""Classification: the mean of −log p(label | text) over the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from afinar.data.chat import Chat
from afinar.data.examples import Dataset, encode_rows
from afinar.data.packing import pack
from afinar.data.rows import Rows
from afinar.data.store import Groups
from afinar.kernels.devices import send
from afinar.nn.network import Network
from afinar.objectives.protocol import Loss


@dataclass(frozen=True)
class Classification:
    labels: Sequence[str] | None
    """In the order of the model's outputs."""

    metrics: ClassVar[tuple[str, ...]] = ("accuracy",)

    def encode(self, rows: Rows, chat: Chat, max_length: int) -> Dataset:
        return encode_rows(rows, chat, max_length, self.labels)

    def terms(self, batch: Groups) -> int:
        return len(batch)

    def loss_for(self, network: Network) -> Callable[[Groups], Loss]:
        def loss(micro_batch: Groups) -> Loss:
            packed = pack(micro_batch.examples)
            hidden, labels = network.hidden(packed), send(packed.targets, network.compute.device)
            hits = torch.cat([logits.argmax(1) for logits in network.logits(hidden)]) == labels
            return Loss(-network.log_probs(hidden, labels).sum(), {"accuracy": hits.sum()})

        return loss
