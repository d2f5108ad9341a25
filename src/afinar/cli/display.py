"""Progress on standard error: bars on a terminal, lines in a log, a line in a notebook.

The first two keep their own time, so that work which cannot report still shows signs of life.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from afinar import distributed
from afinar.cli.terminal import forgiving
from afinar.cli.text import duration, printable, size
from afinar.progress import Event, Listener, Task, listening

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_BEFORE_SHOWN = 0.2
_SECONDS_BEFORE_WAIT_LINE = 3
_SECONDS_BETWEEN_LINES = 10
_BAR_WIDTH = 20
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"

_shown = ExitStack()


def show_progress(on: bool = True) -> None:
    """From now on, show how long work is going, on standard error, as the command line does."""
    _shown.close()
    if on:
        _shown.enter_context(listening(_shown.enter_context(display())))


@contextmanager
def display() -> Iterator[Listener]:
    if distributed.rank():
        yield lambda event: None
        return
    if type(sys.stderr).__module__.startswith("ipykernel") or "google.colab" in sys.modules:
        yield Cell().listen
        return
    can_redraw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    view, over = Bars() if can_redraw else Log(), threading.Event()

    def keep_looking() -> None:
        while not over.wait(_SECONDS_BETWEEN_LOOKS):
            view.look()

    clock = threading.Thread(target=keep_looking, daemon=True)
    clock.start()
    try:
        yield view.listen
    finally:
        over.set()
        clock.join()
        view.clear()


class _View:
    """Knows the open tasks, outermost first, each with its status when it last advanced."""

    def __init__(self) -> None:
        self.tasks: dict[Task, str] = {}
        self._lock = threading.RLock()  # a signal handler may have news

    def listen(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, str):
                self.say(printable(event))
            elif not event.closed:
                self.tasks[event] = _status(event)
            elif self.tasks.pop(event, None) is not None:
                self._forget(event)

    def _forget(self, closed: Task) -> None:
        if not self.tasks:
            self.clear()
        elif closed.total is None and all(task.total is not None for task in self.tasks):
            for task in self.tasks:  # a wait says nothing of their rate
                task.started += time.monotonic() - max(closed.started, task.started)

    def look(self) -> None:
        with self._lock:
            if self.tasks:
                self.show(time.monotonic())

    def say(self, news: str) -> None:
        print(news, file=forgiving(sys.stderr))

    def show(self, now: float) -> None:
        raise NotImplementedError

    def clear(self) -> None:
        """Make way for other output."""


class Log(_View):
    def __init__(self) -> None:
        super().__init__()
        self._last_line = time.monotonic()
        self._named: set[str] = set()

    def say(self, news: str) -> None:
        super().say(news)
        self._last_line = time.monotonic()

    def show(self, now: float) -> None:
        task, status = [*self.tasks.items()][-1]
        is_new_wait = task.total is None and task.label not in self._named
        patience = _SECONDS_BEFORE_WAIT_LINE if is_new_wait else _SECONDS_BETWEEN_LINES
        if now - self._last_line >= patience and now - task.started >= _SECONDS_BEFORE_SHOWN:
            self._named.add(task.label)
            self.say(printable(f"{task.label}: {status}" if status else f"{task.label}..."))


class Bars(_View):
    def __init__(self) -> None:
        super().__init__()
        self._live: Any = None

    def say(self, news: str) -> None:
        self.clear()
        super().say(news)

    def show(self, now: float) -> None:
        if not (
            tasks := [task for task in self.tasks if now - task.started >= _SECONDS_BEFORE_SHOWN]
        ):
            self.clear()
            return
        from rich.console import Console, Group
        from rich.live import Live

        if not self._live:
            console = Console(file=forgiving(sys.stderr))
            self._live = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live.start()
        self._live.update(Group(*(self._line(task, now) for task in tasks)), refresh=True)

    def _line(self, task: Task, now: float) -> Any:
        """The bar takes what room the words leave."""
        from rich.text import Text

        spinner = _SPINNER[int(now / _SECONDS_BETWEEN_LOOKS) % len(_SPINNER)]
        label, status = f"{spinner} {printable(task.label)} ", self.tasks[task]
        bar_width = min(self._live.console.width - len(label) - len(status) - 1, _BAR_WIDTH)
        line = Text(label, no_wrap=True, overflow="ellipsis")
        if task.total and bar_width > 0:
            filled = _filled(task, bar_width)
            line.append("━" * filled, "bar.complete").append(
                "─" * (bar_width - filled) + " ", "dim"
            )
        return line.append(status)

    def clear(self) -> None:
        if self._live:
            live, self._live = self._live, None
            live.stop()


class Cell(_View):
    """A notebook can redraw only its last line. It puts what a thread prints in the cell that
    started that thread, so this view has no clock, and looks when there is news."""

    def __init__(self) -> None:
        super().__init__()
        self._width, self._last_look = 0, 0.0

    def listen(self, event: Event) -> None:
        with self._lock:
            tasks = len(self.tasks)
            super().listen(event)
            is_due = time.monotonic() - self._last_look >= _SECONDS_BEFORE_SHOWN
            if is_due or len(self.tasks) != tasks:
                self.look()

    def say(self, news: str) -> None:
        self.clear()
        super().say(news)

    def show(self, now: float) -> None:
        task, status = [*self.tasks.items()][-1]
        filled = _filled(task, _BAR_WIDTH)
        bar = f" {'━' * filled:─<{_BAR_WIDTH}} " if task.total else "..."
        self._draw(printable(f"{task.label}{bar}{status}"))
        self._last_look = now

    def clear(self) -> None:
        if self._width:
            self._draw("")

    def _draw(self, line: str) -> None:
        print(f"\r{line:<{self._width}}", end="" if line else "\r", file=sys.stderr)
        self._width = len(line)


def _filled(task: Task, width: int) -> int:
    return width * min(task.done, task.total) // task.total if task.total else 0


def _status(task: Task) -> str:
    if task.total is None:
        return ""
    elapsed, done_now = max(time.monotonic() - task.started, 1e-9), task.done - task.done_before
    if task.unit == "bytes":
        amount, rate = f"{size(task.done)} of {size(task.total)}", f"{size(done_now / elapsed)}/s"
    else:
        amount = f"{task.done}/{task.total} {task.unit}"
        rate = task.detail or f"{done_now / elapsed:.3g} {task.unit}/s"
    if not done_now:
        return amount
    return f"{amount}, {rate}, {duration(elapsed * (task.total - task.done) / done_now)} left"
