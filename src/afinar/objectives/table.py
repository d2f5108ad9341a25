"""The objectives, and what must be known of each before torch is imported."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from afinar.objectives.protocol import Objective


@dataclass(frozen=True)
class Entry:
    source: str
    """Its module and class."""
    task: Literal["generate", "classify"] = "generate"
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options of `train` that are its own, with their defaults."""
    alternatives: tuple[str, ...] = ()
    """The columns of a row's answers, if it has several."""
    has_reference: bool = False
    """Whether it compares the network with its own start. The difference is small, so the model's
    dropout is turned off, and `auto` does not take int8."""

    def make(self, **options: Any) -> "Objective":
        made: Objective = pkgutil.resolve_name(f"afinar.objectives.{self.source}")(**options)
        return made


OBJECTIVES = {
    "sft": Entry("supervised:Supervised"),
    "classify": Entry("classification:Classification", task="classify"),
    "dpo": Entry(
        "dpo:Dpo", options={"beta": 0.1}, alternatives=("chosen", "rejected"), has_reference=True
    ),
}
