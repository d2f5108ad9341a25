"""What a run has measured so far."""

from dataclasses import dataclass, field


@dataclass
class History:
    """Each list has an entry for each step."""

    losses: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    """Before clipping. Not finite for a step that loss scaling skipped."""
    tokens: list[int] = field(default_factory=list)
    validation_losses: dict[int, float] = field(default_factory=dict)
    """By the number of steps before them, from 0."""
    seconds: float = 0.0
    """Spent in steps: validation, callbacks and checkpoints are left out."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """What else the loss reports, by name. NaN at a step for which it was not recorded."""
    validation_metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    """The same for each validation."""

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def best_step(self) -> int | None:
        """The first step after which the validation loss was lowest."""
        return min(self.validation_losses, key=self.validation_losses.__getitem__, default=None)
