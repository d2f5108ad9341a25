"""What tuning reports, and the configuration file that is written beside its merge."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from afinar.checkpoint import Checkpoint, Tensor
from afinar.evaluation.records import Score
from afinar.formats.reports import Report, SaveReport
from afinar.quantization.stats import QuantizeReport
from afinar.storage.disk import FilePlan


@dataclass(frozen=True)
class HeldOut:
    model: str
    loss: float
    """The mean of the tasks' losses."""
    scores: list[Score]
    """One for each task."""


@dataclass(frozen=True)
class TuningReport:
    parents: list[HeldOut]
    untuned: HeldOut
    tuned: HeldOut
    steps: int
    best_step: int
    """The step whose coefficients were kept; 0 if none did better than those at the start."""
    low_rank: bool
    """Whether the models' changes were held as adapters."""
    configuration: str
    """The YAML that `merge` makes the same model from."""
    unstored_inputs: list[str]
    """Its placeholders for inputs that were only in memory. Each needs a path before it runs."""


@dataclass(frozen=True, kw_only=True)
class TunedReport(SaveReport):
    configuration_file: str
    tuning: TuningReport


@dataclass(frozen=True)
class TunedQuantizeReport(TunedReport, QuantizeReport):
    pass


@dataclass
class TuningStats(Report):
    tensors: Mapping[str, Tensor]
    tuning: TuningReport

    def sidecars(self, output: Path) -> Mapping[Path, FilePlan]:
        text = self.tuning.configuration.encode(errors="surrogateescape")
        return {configuration_path(output): FilePlan.of(text)}

    def finish(self, saved: SaveReport, written: Checkpoint) -> TunedReport:
        kind = TunedQuantizeReport if isinstance(saved, QuantizeReport) else TunedReport
        file = configuration_path(Path(saved.output))
        return kind(**vars(saved), configuration_file=str(file), tuning=self.tuning)


def configuration_path(output: Path) -> Path:
    named = output if output.name not in ("", "..") else output.resolve()
    return named.with_name(f"{named.name}.tuned.yaml")
