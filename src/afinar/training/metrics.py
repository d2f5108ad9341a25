"""A run's history as JSON Lines and for trackers."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from afinar.checkpoint import Json
from afinar.storage.disk_space import writing
from afinar.training.history import History
from afinar.training.trackers import Log


def records(history: History, first: int = 0) -> Iterator[Json]:
    """One for each step from `first` on. They hold no times, so a rerun gives the same."""
    for step in range(first, history.steps + 1):
        record: Json = {}
        if step:
            norm = history.gradient_norms[step - 1]
            record = {
                "loss": history.losses[step - 1],
                "lr": history.rates[step - 1],
                "grad_norm": norm if math.isfinite(norm) else None,
                "tokens": history.tokens[step - 1],
            }
            metrics = {name: values[step - 1] for name, values in history.metrics.items()}
            record |= {name: value for name, value in metrics.items() if math.isfinite(value)}
        if step in history.validation_losses:
            held_out = {"loss": history.validation_losses[step]}
            held_out |= history.validation_metrics.get(step, {})
            record |= {f"validation_{name}": value for name, value in held_out.items()}
        if record:
            yield {"step": step, **record}


def json_lines(history: History, first: int = 0) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records(history, first)).encode()


@contextmanager
def logging_to(path: Path, trackers: Sequence[Log]) -> Iterator[Callable[[History], None]]:
    """A callback for `fit`. It starts from step 0, and so drops what a killed run had not saved."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file, written = path.open("ab", buffering=0), 0

    def log(history: History) -> None:
        nonlocal written
        with writing(path):
            if not written:
                file.truncate(0)
            file.write(json_lines(history, written))
        for tracker in trackers:
            for record in records(history, written):
                step = record.pop("step")
                tracker({name: value for name, value in record.items() if value is not None}, step)
        written = history.steps + 1

    with file:
        yield log
