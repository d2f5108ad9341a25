"""Classification: the mean of −log p(label | text) over the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from afinar.checkpoint import Array
from afinar.data.chat import Chat
from afinar.data.examples import Dataset, encode_rows
from afinar.data.packing import pack
from afinar.data.rows import Rows
from afinar.data.store import Groups
from afinar.kernels.devices import send
from afinar.nn.network import Network
from afinar.objectives.protocol import Batch, Loss, Objective, Prepare, Setting


@dataclass(frozen=True)
class Classification(Objective):
    labels: Sequence[str] | None
    """In the order of the model's outputs."""

    metrics = ("accuracy",)

    def encode(self, rows: Rows, chat: Chat, max_length: int) -> Dataset:
        return encode_rows(rows, chat, max_length, self.labels)

    def start(self, setting: Setting) -> Prepare:
        return lambda rows, _: Batch(rows, partial(_loss, setting.network, rows))


def _loss(network: Network, rows: Groups, indices: Array) -> Loss:
    packed = pack(rows.select(indices).examples)
    hidden, labels = network.hidden(packed), send(packed.targets, network.compute.device)
    hits = torch.cat([logits.argmax(1) for logits in network.logits(hidden)]) == labels
    return Loss(-network.log_probs(hidden, labels).sum(), {"accuracy": hits.sum()}) * (
        1 / len(rows)
    )
