"""The options that say what training minimises."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from afinar.api.metric_options import OptionalMetrics
from afinar.api.options import COMMA_SEPARATED, SEVERAL, Model, options
from afinar.checkpoint import Checkpoint, Json
from afinar.errors import OptionError
from afinar.evaluation.questions import MetricFile
from afinar.formats.kinds import load_to_run
from afinar.objectives.table import OBJECTIVES, Entry

if TYPE_CHECKING:
    from afinar.objectives.protocol import Objective

    _Name = str
    _LossType = str
else:  # a classifier's objective follows from its task
    _Name = Literal[tuple(name for name, entry in OBJECTIVES.items() if entry.task == "generate")]
    _LossType = Literal[tuple(name for entry in OBJECTIVES.values() for name in entry.loss_types)]

_MOST_SAMPLES = 1024


@options
class ObjectiveOptions:
    _: KW_ONLY
    objective: _Name = "sft"
    """sft learns to write each row's answer. dpo, orpo and simpo learn to prefer a chosen answer to
    a rejected one, and kto good answers to bad ones. distill learns from a teacher, and grpo from
    rewards."""
    beta: NonNegativeFloat | None = None
    """For dpo, kto (both 0.1) and grpo (0): the higher, the nearer the model stays to its start.
    For orpo (0.1) and simpo (2), the scale of the preference. For distill (0), from forward KL at 0
    to reverse KL at 1."""
    loss_type: _LossType | None = None
    """For dpo: sigmoid (the default), ipo or robust. For grpo: dapo (the default), grpo or
    dr_grpo."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] | None = None
    """The share of pairs that may be the wrong way round: for dpo's robust loss (0.1), and for
    simpo (0)."""
    sft_weight: NonNegativeFloat | None = None
    """For dpo and simpo: add this much of the chosen answers' supervised loss."""
    gamma: NonNegativeFloat | None = None
    """For simpo: the margin to aim for. The default is 0.5."""
    desirable_weight: PositiveFloat | None = None
    """For kto: what a good answer weighs. The default is 1."""
    undesirable_weight: PositiveFloat | None = None
    """For kto: what a bad answer weighs. The default is 1."""

    teacher: Annotated[Sequence[Model] | None, SEVERAL] = None
    """For distill: the models to learn from, which must have the student's tokens."""
    teacher_weights: Annotated[Sequence[PositiveFloat] | None, COMMA_SEPARATED] = None
    """For the mean of several teachers' logits, such as 2,1. The default is equal weights."""
    label_share: Annotated[float, Field(ge=0, lt=1)] | None = None
    """For distill: the share of the loss that is the supervised one. The default is 0."""
    on_policy: Annotated[float, Field(ge=0, le=1)] | None = None
    """For distill: the share of steps on the student's own answers. At 1, rows need no answers."""

    reward: OptionalMetrics = None
    """For grpo: match, contains, number, choice, json, tool_call, or your own FILE.py:FUNCTION."""
    reward_weights: Annotated[Sequence[float] | None, COMMA_SEPARATED] = None
    """For the sum of several rewards, such as 1,0.2. The default is 1 for each."""
    samples: Annotated[int, Field(ge=2, le=_MOST_SAMPLES)] | None = None
    """For grpo: answers to each prompt. The default is 8."""
    scale_rewards: Literal["group", "batch", "none"] | None = None
    """For grpo: divide advantages by this deviation of the rewards. The default is group, but none
    for dr_grpo."""
    max_tokens: PositiveInt | None = None
    """The longest answer that the model writes. The default is 256 for grpo and 128 for distill."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """For grpo and distill: divides the logits, in the loss and in sampling. The default is 1."""

    def __post_init__(self) -> None:
        name, entry = self.objective, OBJECTIVES[self.objective]
        own = {"objective", *entry.options, *["loss_type"] * bool(entry.loss_types)}
        if idle := [option for option in self._given() if option not in own]:
            raise OptionError(dict.fromkeys(idle, f"has no effect on the objective {name}."))
        problems = {
            "loss_type": self.loss_type not in (None, *entry.loss_types)
            and f"for {name} is one of {', '.join(entry.loss_types)}.",
            "beta": (self.beta == 0 and entry.options["beta"] and f"must be above 0 for {name}.")
            or (name == "distill" and (self.beta or 0) > 1 and "is at most 1 for distill."),
            "label_smoothing": self.label_smoothing is not None
            and (name == "dpo" and self.loss_type != "robust")
            and "has no effect on dpo, unless the loss type is robust.",
            "max_tokens": (self.max_tokens and name == "distill" and not self.on_policy)
            and "has no effect unless some steps are on policy.",
            "label_share": (self.label_share and self.on_policy == 1)
            and "has no effect when every answer is the student's own.",
        }
        for listed in filter(entry.options.__contains__, ("teacher", "reward")):
            count, weights = len(getattr(self, listed) or ()), getattr(self, f"{listed}_weights")
            problems[listed] = not count and f"is required for {name}."
            problems[f"{listed}_weights"] = (
                count and weights is not None and len(weights) != count
            ) and (f"needs one weight for each {listed}, and has {len(weights)} for {count}.")
        if any(problems.values()):
            raise OptionError({option: str(why) for option, why in problems.items() if why})

    def entry(self, classifies: bool) -> Entry:
        if classifies and self.objective != "sft":
            raise OptionError({"objective": "is for language models, and this run classifies."})
        return OBJECTIVES["classify" if classifies else self.objective]

    def has_reference(self) -> bool:
        return OBJECTIVES[self.objective].reference and self._own_options()["beta"] > 0

    def make_objective(self) -> "Objective":
        own = self._own_options()
        if self.teacher:
            own["teacher"] = [*map(load_to_run, self.teacher)]
        return OBJECTIVES[self.objective].make(**own)

    def recorded_objective(self) -> Json:
        """The default one is left unsaid, as in the checkpoints of releases that had no other."""
        own = self._own_options()
        for name in own.keys() & {"teacher", "reward"}:
            own[name] = [*map(_recorded_name, own[name])]
        return {} if self.objective == "sft" else {"objective": self.objective, **own}

    def _given(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(ObjectiveOptions)}
        return {name: value for name, value in values.items() if value is not None}

    def _own_options(self) -> dict[str, Any]:
        entry = OBJECTIVES[self.objective]
        own = {**entry.options} | ({"loss_type": entry.loss_types[0]} if entry.loss_types else {})
        if self.loss_type == "dr_grpo":
            own["scale_rewards"] = "none"
        return own | {name: value for name, value in self._given().items() if name in own}


def _recorded_name(given: Any) -> str:
    """Of a teacher or a reward, without its folder."""
    if isinstance(given, MetricFile):
        return f"{given.path.name}:{given.name.rpartition(':')[2]}"
    if isinstance(given, Mapping):
        return given.name if isinstance(given, Checkpoint) else "tensors in memory"
    return getattr(given, "__name__", type(given).__name__) if callable(given) else Path(given).name
