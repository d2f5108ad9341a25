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
    return _falling(
        lambda done: (1 + math.cos(math.pi * done)) / 2, lr_max, lr_min, warmup_steps, total_steps
    )


def cosine(lr_max: float, lr_min: float, total_steps: int, *, warmup_steps: int = 0) -> Schedule:
    """`warmup_cosine`, with no warm-up unless one is asked for."""
    return warmup_cosine(lr_max, lr_min, warmup_steps, total_steps)


def linear(lr_max: float, lr_min: float, total_steps: int, *, warmup_steps: int = 0) -> Schedule:
    """A straight line from `lr_max` down to `lr_min`, where it stays."""
    return _falling(lambda done: 1 - done, lr_max, lr_min, warmup_steps, total_steps)


def constant(lr: float, *, warmup_steps: int = 0) -> Schedule:
    """`lr` at every step after the warm-up."""
    return _warmed_up(lambda _: lr, lr, lr, warmup_steps)


def step_decay(
    lr_max: float, lr_min: float, every: int, factor: float, *, warmup_steps: int = 0
) -> Schedule:
    """`lr_max`, multiplied by `factor` each `every` steps after the warm-up, down to `lr_min`."""
    if every < 1 or not 0 < factor <= 1:
        raise InputError(f"Decay needs every >= 1 and 0 < factor <= 1; they are {every}, {factor}.")
    return _warmed_up(
        lambda step: max(lr_min, lr_max * factor ** (step // every)), lr_max, lr_min, warmup_steps
    )


def _falling(
    shape: Callable[[float], float], lr_max: float, lr_min: float, warmup: int, total: int
) -> Schedule:
    """`shape` falls from 1 to 0 as the share of the decay that is done rises from 0 to 1."""
    if total < 0:
        raise InputError(f"A schedule cannot have {total} steps.")

    def rate(step: int) -> float:
        length = total - warmup
        return lr_min + (lr_max - lr_min) * shape(step / length) if step < length else lr_min

    return _warmed_up(rate, lr_max, lr_min, warmup)


def _warmed_up(then: Schedule, lr_max: float, lr_min: float, warmup: int) -> Schedule:
    """`then` counts its steps from the end of the warm-up."""
    if not 0 <= lr_min <= lr_max < math.inf:
        raise InputError(f"Rates need 0 <= lr_min <= lr_max; lr_min is {lr_min}, lr_max {lr_max}.")
    if warmup < 0:
        raise InputError(f"A warm-up cannot have {warmup} steps.")
    return lambda step: lr_max * step / warmup if step < warmup else then(step - warmup)


def set_rate(optimizer: Any, rate: float) -> None:
    """Give each of a torch optimizer's `param_groups` this rate, times its `lr_ratio` if any."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("lr_ratio", 1)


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
        set_rate(optimizer, self.get_lr())

    def state_dict(self) -> dict[str, int]:
        return {"version": _STATE_VERSION, "step": self.current_step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        is_ours = isinstance(state, Mapping) and state.get("version") == _STATE_VERSION
        step = state.get("step") if is_ours else None
        if type(step) is not int or not 0 <= step < 2**63:
            raise InputError(f"{state!r} is not a scheduler state of version {_STATE_VERSION}.")
        self.current_step = step
