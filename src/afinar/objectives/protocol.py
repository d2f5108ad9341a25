"""What the training loop needs of an objective."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from torch import Tensor

from afinar.data.chat import Chat
from afinar.data.examples import Dataset
from afinar.data.rows import Rows
from afinar.data.store import Groups
from afinar.nn.network import Network


@dataclass(frozen=True)
class Loss:
    """A scalar to minimise, and named scalars to log with it."""

    value: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)

    def __mul__(self, weight: float) -> "Loss":
        return Loss(self.value * weight, {name: x * weight for name, x in self.metrics.items()})


class Objective(Protocol):
    """A loss is a mean of terms. Objectives only sum them, and the loop divides by the whole
    batch's count, so it does not matter how a batch is split among micro-batches and processes."""

    metrics: ClassVar[tuple[str, ...]]
    """The names of its metrics, which are means over the same terms."""

    def encode(self, rows: Rows, chat: Chat, max_length: int) -> Dataset:
        """Rows as groups of sequences. A group is never split between micro-batches."""

    def terms(self, batch: Groups) -> int:
        """How many terms these groups add."""

    def loss_for(self, network: Network) -> Callable[[Groups], Loss]:
        """The function that sums a micro-batch's terms. Called once, on the untrained network."""
