"""Learning-rate schedules, optimizers and clipping. Importing them does not import torch."""

from afinar.optim.optimizers import clip_gradients, optimizer
from afinar.optim.schedules import (
    Schedule,
    Scheduler,
    constant,
    cosine,
    linear,
    step_decay,
    warmup_cosine,
)

__all__ = [
    "Schedule",
    "Scheduler",
    "clip_gradients",
    "constant",
    "cosine",
    "linear",
    "optimizer",
    "step_decay",
    "warmup_cosine",
]
