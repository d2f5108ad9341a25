"""The options that say what training minimises."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PositiveFloat

from afinar.api.options import options
from afinar.errors import OptionError
from afinar.objectives.table import OBJECTIVES, Entry

if TYPE_CHECKING:
    _Name = str
else:  # a classifier's objective follows from its task
    _Name = Literal[tuple(name for name, entry in OBJECTIVES.items() if entry.task == "generate")]


@options
class ObjectiveOptions:
    _: KW_ONLY
    objective: _Name = "sft"
    """sft learns to write each row's answer. dpo learns to prefer its chosen answer to its
    rejected one."""
    beta: PositiveFloat | None = None
    """For dpo: the higher, the nearer the model stays to its start. The default is 0.1."""

    def __post_init__(self) -> None:
        others = {name for entry in OBJECTIVES.values() for name in entry.options}
        others -= OBJECTIVES[self.objective].options.keys()
        if idle := sorted(name for name in others if getattr(self, name) is not None):
            raise OptionError(
                dict.fromkeys(idle, f"has no effect on the objective {self.objective}.")
            )

    def entry(self, classifies: bool) -> Entry:
        if classifies and self.objective != "sft":
            raise OptionError({"objective": "is for language models, and this run classifies."})
        return OBJECTIVES["classify" if classifies else self.objective]

    def own_options(self) -> dict[str, Any]:
        defaults = OBJECTIVES[self.objective].options
        given = {name: value for name in defaults if (value := getattr(self, name)) is not None}
        return {**defaults, **given}
