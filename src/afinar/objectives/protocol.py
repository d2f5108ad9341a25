"""What the training loop needs of an objective."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from torch import Tensor

from afinar.checkpoint import Array, Json
from afinar.data.chat import Chat
from afinar.data.examples import Dataset, encode_rows
from afinar.data.rows import Rows
from afinar.data.splitting import Splitting
from afinar.data.store import Groups
from afinar.nn.network import Network
from afinar.nn.precision import Compute


@dataclass(frozen=True)
class Loss:
    """A scalar to minimise, and named scalars to log with it."""

    value: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)

    def __mul__(self, weight: float) -> "Loss":
        return Loss(self.value * weight, {name: x * weight for name, x in self.metrics.items()})


@dataclass(frozen=True)
class Batch:
    """A step's work, once all is known that depends on the whole of it. So it does not matter how
    its groups are split among micro-batches and processes."""

    groups: Groups
    loss: Callable[[Array], Loss]
    """What the groups with these indices add to the batch's loss and metrics."""
    known: Mapping[str, float] = field(default_factory=dict)
    """What is added to the metrics, or to the `loss`, with no run of the network."""
    tokens: int | None = None
    """For the log, if they are not those of the groups."""


Prepare = Callable[[Groups, int | None], Batch]
"""From a step's rows and its number. The held-out rows have none. Every process calls it alike."""


@dataclass(frozen=True)
class Job:
    """What is known of a run before any weights are loaded."""

    compute: Compute
    chat: Chat
    max_length: int
    rows: Groups
    held_out: Groups | None
    batch_size: int
    repeats: bool
    """Whether it goes past its first epoch."""
    seed: int
    sharded: bool
    has_reference: bool
    """Whether the objective keeps a copy of the trained weights, as they are at the start."""

    @property
    def everything(self) -> list[Groups]:
        return [self.rows, self.held_out] if self.held_out else [self.rows]

    @property
    def longest(self) -> int:
        """The tokens in its largest group."""
        return max(int(part.lengths.max()) for part in self.everything)


@dataclass(frozen=True)
class Needs:
    longest: int
    """The tokens in the largest group that a batch can have."""
    held_bytes: int = 0
    """Of other models."""
    files: Sequence[Path] = ()
    """Further inputs, which the output must not replace."""
    contents: Json = field(default_factory=dict)
    """Digests of those, which a resumed run must find the same."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Setting:
    job: Job
    network: Network
    splitting: Splitting
    free_bytes: int
    """What the weights leave for activations, or between steps for a cache."""


class Objective(Protocol):
    """Only `start` has no default."""

    @property
    def metrics(self) -> Sequence[str]:
        return ()

    def encode(self, rows: Rows, chat: Chat, max_length: int) -> Dataset:
        """Rows as groups of sequences."""
        return encode_rows(rows, chat, max_length)

    def needs(self, job: Job) -> Needs:
        """Refuses a job that it cannot do."""
        return Needs(job.longest)

    def start(self, setting: Setting) -> Prepare:
        """Called once, on the untrained network."""

    def warnings(self, metrics: Mapping[str, Sequence[float]]) -> list[str]:
        """About a finished run, from each step's metrics."""
        return []
