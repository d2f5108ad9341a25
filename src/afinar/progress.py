"""How long work reports its progress. The library prints nothing: a front end listens."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(eq=False)
class Task:
    """A piece of work under way. Any thread may advance it."""

    label: str
    total: int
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

_listener: ContextVar[Listener] = ContextVar("listener", default=lambda event: None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def task(label: str, total: int, unit: str, done: int = 0) -> Iterator[Task]:
    current = Task(label, total, unit, _listener.get(), done, done)
    current.listener(current)
    try:
        yield current
    finally:
        current.closed = True
        current.listener(current)


def say(news: str) -> None:
    _listener.get()(news)
