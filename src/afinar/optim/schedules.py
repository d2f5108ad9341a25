"""A schedule is a function from the step, counted from 0, to the learning rate."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from afinar.errors import InputError

Schedule = Callable[[int], float]

_STATE_VERSION = 1


def warmup_cosine(lr_max: float, lr_min: float, warmup_steps: int, total_steps: int) -> Schedule:
    """A linear rise from 0 to `lr_max`, then half a cosine down to `lr_min`, where it stays.

    The warm-up runs to its end even if that is after `total_steps`.

    >>> rate = warmup_cosine(lr_max=1.0, lr_min=0.5, warmup_steps=2, total_steps=4)
    >>> [rate(step) for step in range(6)]
    [0.0, 0.5, 1.0, 0.75, 0.5, 0.5]
    """
    if not 0 <= lr_min <= lr_max < math.inf:
        raise InputError(f"Rates need 0 <= lr_min <= lr_max; lr_min is {lr_min}, lr_max {lr_max}.")
    if warmup_steps < 0 or total_steps < 0:
        raise InputError(f"Step counts cannot be negative: {warmup_steps} and {total_steps}.")

    def rate(step: int) -> float:
        if step < warmup_steps:
            return lr_max * step / warmup_steps
        if step >= total_steps:
            return lr_min
        progress = (step - warmup_steps) / (total_steps - warmup_steps)
        return lr_min + (lr_max - lr_min) * (1 + math.cos(math.pi * progress)) / 2

    return rate


@dataclass
class Scheduler:
    """A schedule with a place in it, for loops that prefer to keep no step count."""

    schedule: Schedule
    current_step: int = 0

    def get_lr(self) -> float:
        return self.schedule(self.current_step)

    def step(self) -> None:
        self.current_step += 1

    def apply(self, optimizer: Any) -> None:
        """Set the current rate on each of a torch optimizer's `param_groups`."""
        for group in optimizer.param_groups:
            group["lr"] = self.get_lr()

    def state_dict(self) -> dict[str, int]:
        return {"version": _STATE_VERSION, "step": self.current_step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if state.get("version") != _STATE_VERSION or "step" not in state:
            raise InputError(f"{dict(state)} is not a scheduler state of version {_STATE_VERSION}.")
        self.current_step = state["step"]
