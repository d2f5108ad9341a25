"""Progress on standard error: bars on a terminal, sparse lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from afinar import distributed
from afinar.cli.text import duration, printable, size
from afinar.progress import Event, Listener, Task

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def display() -> Iterator[Listener]:
    if distributed.rank():
        yield lambda event: None
    elif sys.stderr.isatty():
        with _bars() as listener:
            yield listener
    else:
        yield _lines()


def _lines() -> Listener:
    last_shown: dict[Task, float] = {}

    def listen(event: Event) -> None:
        if isinstance(event, str):
            print(printable(event), file=sys.stderr)
        elif event.closed:
            last_shown.pop(event, None)
        elif time.monotonic() - last_shown.get(event, event.started) >= _SECONDS_BETWEEN_LINES:
            last_shown[event] = time.monotonic()
            print(printable(f"{event.label}: {_status(event)}"), file=sys.stderr)

    return listen


@contextmanager
def _bars() -> Iterator[Listener]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn
    from rich.table import Column

    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[status]}", markup=False, table_column=Column(no_wrap=False)),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    shown: dict[Task, TaskID] = {}

    def listen(event: Event) -> None:
        if isinstance(event, str):
            bars.console.print(printable(event), markup=False, highlight=False)
        elif event.closed:
            bars.remove_task(shown.pop(event))
            if not shown:  # even with no bar, each redraw would erase a half-written line
                bars.stop()
        elif event in shown:
            bars.update(shown[event], completed=event.done, status=_status(event))
        else:
            shown[event] = bars.add_task(printable(event.label), total=event.total, status="")
            bars.start()

    try:
        yield listen
    finally:
        bars.live.stop()


def _status(task: Task) -> str:
    elapsed = max(time.monotonic() - task.started, 1e-9)
    if task.unit == "bytes":
        parts = [f"{size(task.done)} of {size(task.total)}", f"{size(task.done / elapsed)}/s"]
    else:
        rate = task.detail or f"{task.done / elapsed:.3g} {task.unit}/s"
        parts = [f"{task.done}/{task.total} {task.unit}", rate]
    if done_now := task.done - task.done_before:
        parts.append(f"{duration(elapsed * (task.total - task.done) / done_now)} left")
    return ", ".join(parts)
