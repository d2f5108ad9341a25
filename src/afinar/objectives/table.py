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
    rows: Literal["answers", "pairs", "verdicts", "prompts"] = "answers"
    """What it learns from."""
    loss_types: tuple[str, ...] = ()
    """Its variants. The first is the default."""
    lr: float = 2e-4
    """The default, which suits an adapter."""
    dropout: bool = False
    """Whether the model's own dropout acts. It would blur the difference between two runs of it."""
    reference: bool = False
    """Whether a `beta` above 0 compares the network with its start."""

    def make(self, **options: Any) -> "Objective":
        made: Objective = pkgutil.resolve_name(f"afinar.objectives.{self.source}")(**options)
        return made


OBJECTIVES = {
    "sft": Entry("supervised:Supervised", dropout=True),
    "classify": Entry("classification:Classification", task="classify", dropout=True),
    "dpo": Entry(
        "dpo:Dpo",
        options={"beta": 0.1, "label_smoothing": 0.1, "sft_weight": 0.0},
        rows="pairs",
        loss_types=("sigmoid", "ipo", "robust"),
        lr=5e-5,
        reference=True,
    ),
    "orpo": Entry("orpo:Orpo", options={"beta": 0.1}, rows="pairs"),
    "simpo": Entry(
        "simpo:Simpo",
        options={"beta": 2.0, "gamma": 0.5, "label_smoothing": 0.0, "sft_weight": 0.0},
        rows="pairs",
        lr=5e-5,
    ),
    "kto": Entry(
        "kto:Kto",
        options={"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0},
        rows="verdicts",
        lr=5e-5,
        reference=True,
    ),
    "distill": Entry(
        "distillation:Distillation",
        options={
            **dict.fromkeys(("teacher", "teacher_weights")),
            "beta": 0.0,
            "temperature": 1.0,
            "label_share": 0.0,
            "on_policy": 0.0,
            "max_tokens": 128,
        },
    ),
    "grpo": Entry(
        "grpo:Grpo",
        options={
            **dict.fromkeys(("reward", "reward_weights")),
            "samples": 8,
            "max_tokens": 256,
            "temperature": 1.0,
            "beta": 0.0,
            "scale_rewards": "group",
        },
        rows="prompts",
        loss_types=("dapo", "grpo", "dr_grpo"),
        lr=1e-4,
        reference=True,
    ),
}
