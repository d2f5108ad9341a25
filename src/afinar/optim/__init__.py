"""Learning-rate schedules. They need no torch."""

from afinar.optim.schedules import Schedule, Scheduler, warmup_cosine

__all__ = ["Schedule", "Scheduler", "warmup_cosine"]
