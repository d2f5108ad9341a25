"""What tuning reports, and the configuration file that is written beside its merge."""

from dataclasses import dataclass, field

from afinar.checkpoint import Checkpoint
from afinar.evaluation.records import Score
from afinar.formats.saving import QuantizeReport, SaveReport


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


@dataclass(frozen=True, eq=False, repr=False)
class Tuned(Checkpoint):
    tuning: TuningReport = field(kw_only=True)
    merged: Checkpoint = field(kw_only=True)
    """As its configuration gives it. If `tensors` are no longer its, `tuning` is out of date."""


@dataclass(frozen=True, kw_only=True)
class TunedReport(SaveReport):
    configuration_file: str
    tuning: TuningReport


@dataclass(frozen=True)
class TunedQuantizeReport(TunedReport, QuantizeReport):
    pass
