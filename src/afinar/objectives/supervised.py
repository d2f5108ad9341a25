"""Supervised fine-tuning: the mean of −log p(token | those before it) over the answers' tokens."""

from collections.abc import Callable
from typing import ClassVar

from afinar.data.chat import Chat
from afinar.data.examples import Dataset, encode_rows
from afinar.data.packing import pack
from afinar.data.rows import Rows
from afinar.data.store import Groups
from afinar.nn.network import Network
from afinar.objectives.protocol import Loss


class Supervised:
    metrics: ClassVar[tuple[str, ...]] = ()

    def encode(self, rows: Rows, chat: Chat, max_length: int) -> Dataset:
        return encode_rows(rows, chat, max_length)

    def terms(self, batch: Groups) -> int:
        return int(batch.examples.targets.sum())

    def loss_for(self, network: Network) -> Callable[[Groups], Loss]:
        def loss(micro_batch: Groups) -> Loss:
            packed = pack(micro_batch.examples)
            return Loss(-network.log_probs(network.hidden(packed), packed.targets).sum())

        return loss
