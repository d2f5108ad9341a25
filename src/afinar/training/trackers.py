"""Handing a run's metrics to an experiment tracker. Each is a context that gives a `Log`."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from afinar import progress
from afinar.checkpoint import Json
from afinar.checkpoint.overlapping import overlapping
from afinar.errors import AfinarError, without_secrets

Log = Callable[[Mapping[str, float], int], object]
"""Takes a step's metrics by name, and its number."""

_PROJECT = "afinar"


@contextmanager
def _wandb(wandb: Any, name: str, settings: Json) -> Iterator[Log]:
    project = os.environ.get("WANDB_PROJECT", _PROJECT)
    with wandb.init(project=project, name=name, config=settings, reinit="create_new") as run:
        yield lambda metrics, step: run.log(metrics, step=step)


@contextmanager
def _mlflow(mlflow: Any, name: str, settings: Json) -> Iterator[Log]:
    with mlflow.start_run(run_name=name, nested=mlflow.active_run() is not None):
        mlflow.log_params(settings)
        yield lambda metrics, step: mlflow.log_metrics(metrics, step=step)


@contextmanager
def _trackio(trackio: Any, name: str, settings: Json) -> Iterator[Log]:
    project = os.environ.get("TRACKIO_PROJECT", _PROJECT)
    run = trackio.init(project, name, config=settings, embed=False, capture_console=False)
    try:
        yield lambda metrics, step: run.log(metrics, step=step)
    finally:
        trackio.finish()


_TRACKERS = {"wandb": _wandb, "mlflow": _mlflow, "trackio": _trackio}
"""By their packages' names."""

_aside = overlapping(lambda: redirect_stdout(sys.stderr))
"""Trackers print, and standard output is for the report."""


@contextmanager
def tracking(tracker: str, name: str, settings: Json) -> Iterator[Log]:
    """A tracker that cannot start stops the run. Later it only falls silent, and costs no work."""
    stack, has_failed = ExitStack(), False

    def attempt(call: Callable[..., object], *arguments: object) -> None:
        nonlocal has_failed
        try:
            with _aside():
                call(*arguments)
        except Exception as error:
            has_failed = True
            progress.say(f"warning: {tracker} gets no more metrics: {without_secrets(str(error))}")

    def forgiving_log(metrics: Mapping[str, float], step: int) -> None:
        if not has_failed:
            attempt(log, metrics, step)

    try:
        with _aside():
            library = importlib.import_module(tracker)
            log = stack.enter_context(_TRACKERS[tracker](library, name, settings))
    except Exception as error:
        raise AfinarError(f"{tracker} cannot start a run: {error}") from None
    try:
        yield forgiving_log
    finally:
        attempt(stack.__exit__, *sys.exc_info())  # so that it can mark the run as failed


@contextmanager
def tensorboard(folder: Path) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(metrics: Mapping[str, float], step: int) -> None:
        for name, value in metrics.items():
            board.add_scalar(name, value, step)

    with SummaryWriter(folder, purge_step=0, flush_secs=10) as board:
        yield log
