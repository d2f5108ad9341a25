"""The records that say how two models differ."""

from dataclasses import dataclass
from typing import Any

from afinar.printing import Printable


@dataclass(frozen=True)
class ShapeDifference:
    parameter_name: str
    shape_first: tuple[int, ...]
    shape_second: tuple[int, ...]


@dataclass(frozen=True)
class ValueDifference:
    parameter_name: str
    mean_absolute_diff: float
    max_absolute_diff: float
    relative_diff_percent: float
    """100 × mean|a − b| / mean|a|. Infinite if a is all zeros and b is not."""
    cosine_similarity: float
    """0 if either norm is."""
    non_finite_mismatches: int
    """Places where one is NaN or infinite and the other is not the same. The figures omit them."""
    changed: bool


@dataclass(frozen=True)
class TaskVectorAgreement:
    """How alike the changes are that two models make to their base."""

    parameter_name: str
    cosine_similarity: float
    sign_conflict_percent: float
    """Of the elements that both change, those that they change in opposite directions."""
    overlap: int
    """How many elements both change."""


@dataclass(frozen=True)
class TaskVectors:
    base: str
    overall: TaskVectorAgreement
    tensors: list[TaskVectorAgreement]


@dataclass(frozen=True)
class ConfigDifference:
    file: str
    key: str
    first: Any
    second: Any
    """None, like `first`, where the key is absent."""


@dataclass(frozen=True)
class VocabularyDifference:
    sizes: tuple[int, int]
    only_in_first: list[str]
    only_in_second: list[str]
    moved: list[str]
    """Tokens that both have, under different ids."""


@dataclass(frozen=True)
class DiffReport(Printable):
    """How two models differ. Each pair is (first, second)."""

    models: tuple[str, str]
    tensor_counts: tuple[int, int]
    param_counts: tuple[int, int]
    """Elements."""
    memory_footprints: tuple[int, int]
    """Bytes as stored."""
    common_parameters: list[str]
    only_in_first: list[str]
    only_in_second: list[str]
    shape_differences: list[ShapeDifference]
    value_differences: list[ValueDifference]
    """One for each tensor whose values were compared, changed or not."""
    overall: ValueDifference | None
    """The same figures over all the compared float tensors together."""
    not_compared: int
    """Common tensors of one shape whose values were not read."""
    threshold: float
    task_vectors: TaskVectors | None
    config_differences: list[ConfigDifference]
    vocabulary_difference: VocabularyDifference | None
    chat_template_difference: list[str]
    """The lines of a unified diff."""
    differs: bool
    """Whether the tensors' names, shapes or compared values differ."""
    check_failed: bool
    warnings: list[str]

    @property
    def changed(self) -> list[ValueDifference]:
        """The changed tensors, the most changed first."""
        changed = (difference for difference in self.value_differences if difference.changed)
        return sorted(changed, key=lambda d: (-d.non_finite_mismatches, -d.relative_diff_percent))
