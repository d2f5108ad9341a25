"""What `eval` returns."""

from dataclasses import dataclass, field

from afinar.evaluation.questions import Question
from afinar.evaluation.records import Comparison, Score
from afinar.printing import Printable


@dataclass(frozen=True)
class ModelResult:
    model: str
    size_bytes: int
    """Of its tensors as they are stored, scales included."""
    scores: list[Score]
    """One for each data file."""
    answers: list[str]
    """One for each of the report's questions."""


@dataclass(frozen=True)
class EvaluateReport(Printable):
    models: list[ModelResult]
    """Empty after a dry run."""
    reference: ModelResult | None
    questions: list[Question]
    warnings: list[str]
    comparisons: list[Comparison] = field(default_factory=list)
    output: str | None = None
    html: str | None = None
