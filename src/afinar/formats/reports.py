"""What saving reports, and how the operation that made a lazy checkpoint adds to that.

A lazy operation returns before it has computed anything. What it has to tell, such as its rounding
error, is known only once a writer has pulled the rows, so it travels with the checkpoint.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from afinar.checkpoint import Checkpoint, Tensor
from afinar.printing import Written
from afinar.storage.disk import FilePlan


@dataclass(frozen=True)
class SaveReport(Written):
    """What was written or, in a dry run, what would be."""

    output: str
    format: str
    dry_run: bool
    tensors: int
    parameters: int
    size_bytes: int
    bits_per_weight: float
    types: dict[str, int]
    """How many tensors are stored in each dtype or quantization type."""
    seconds: float
    warnings: list[str]
    not_carried: list[str] = field(default_factory=list, kw_only=True)
    """What the inputs have and the output lacks, such as files, a graph or an optimizer's state."""
    parts: list[str] = field(default_factory=list, kw_only=True)
    """The files of a GGUF model that is split. `output` is then the first, which loads them all."""


@dataclass(frozen=True)
class Budget:
    """For a model whose size is slow to find out, because its types are chosen to fit one."""

    limit: int | None
    """The most bytes that the output may have."""
    expected: int
    """The disk space to check for before the types are chosen, or 0 if that is not known."""


class Report(Protocol):
    """An operation's account of its result, which fills in as the tensors are computed."""

    tensors: Mapping[str, Tensor]
    """The tensors that it speaks of."""
    budget: Budget | None = None

    def sidecars(self, output: Path) -> Mapping[Path, FilePlan]:
        """Further files, which arrive together with the model."""
        return {}

    def finish(self, saved: SaveReport, written: Checkpoint) -> SaveReport:
        """`saved` with this operation's fields. `written` is the model as its format holds it."""


def with_report(model: Checkpoint, report: Report) -> Checkpoint:
    return replace(model, reports=(*reports_of(model), report))


def reports_of(model: Checkpoint) -> list[Report]:
    """Those that still hold, oldest first. A report lapses when the tensors are replaced."""
    return [report for report in model.reports if report.tensors is model.tensors]
