"""How long work reports its progress. The library prints nothing: a front end listens."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Task:
    """A piece of work under way. Any thread may advance it."""

    label: str
    total: int | None
    """None for a wait, whose length is not known."""
    unit: str
    listener: "Listener"
    done: int = 0
    done_before: int = 0
    """How much of `done` is from an earlier run, and so says nothing of the rate."""
    detail: str = ""
    closed: bool = False
    started: float = field(default_factory=time.monotonic)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def advance(self, amount: int = 1, detail: str = "") -> None:
        with self._lock:
            self.done += amount
            self.detail = detail
            self.listener(self)


Event = Task | str
"""A task that changed, or a line of news."""

Listener = Callable[[Event], None]

_listeners: list[Listener] = [lambda event: None]
"""The last one hears the whole process, since worker threads have news too."""


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def task(label: str, total: int | None, unit: str, done: int = 0) -> Iterator[Task]:
    current = Task(label, total, unit, _listeners[-1], done, done)
    current.listener(current)
    try:
        yield current
    finally:
        current.closed = True
        current.listener(current)


def waiting(label: str) -> AbstractContextManager[Task]:
    """Work with nothing to count. It is shown only if it turns out to be slow."""
    return task(label, None, "")


def say(news: str) -> None:
    _listeners[-1](news)
