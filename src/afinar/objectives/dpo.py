"""Direct preference optimisation (Rafailov et al., 2023).

An answer's reward is β·log(π(answer) / π_reference(answer)), where the reference is the network as
training finds it. A pair's loss is −log σ(chosen's reward − rejected's reward).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from afinar.data.chat import Chat
from afinar.data.examples import Dataset, encode_rows
from afinar.data.packing import pack
from afinar.data.rows import Rows
from afinar.data.store import Groups
from afinar.nn.network import Network
from afinar.nn.reference import as_it_is_now
from afinar.objectives.protocol import Loss


@dataclass(frozen=True)
class Dpo:
    beta: float

    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "margin")

    def encode(self, rows: Rows, chat: Chat, max_length: int) -> Dataset:
        """Each group is the chosen conversation and then the rejected one."""
        return encode_rows(rows, chat, max_length)

    def terms(self, batch: Groups) -> int:
        return len(batch)

    def loss_for(self, network: Network) -> Callable[[Groups], Loss]:
        reference = as_it_is_now(network)

        def loss(pairs: Groups) -> Loss:
            packed = pack(pairs.examples)
            before = reference(packed)
            log_ratios = network.log_probs(network.hidden(packed), packed.targets) - before
            by_answer = log_ratios.split(pairs.examples.targets.tolist())
            rewards = self.beta * torch.stack([answer.sum() for answer in by_answer])
            margins = rewards[0::2] - rewards[1::2]
            metrics = {"accuracy": (margins > 0).sum(), "margin": margins.sum()}
            return Loss(-torch.nn.functional.logsigmoid(margins).sum(), metrics)

        return loss
