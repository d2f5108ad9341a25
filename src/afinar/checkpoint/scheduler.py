"""Running work on every core, in a way that nests.

Writers map over tensors, each tensor maps over its tiles, and a tile may need a statistic that
maps over tiles again. A worker that maps takes items from its own list while idle workers join
in, so it waits only for items that are already running, never for a place in the pool.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from afinar.checkpoint.heap import keep_tile_buffers

T = TypeVar("T")
R = TypeVar("R")

_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_worker = threading.local()


@dataclass(frozen=True)
class _Crew:
    pool: ThreadPoolExecutor
    size: int
    stop: threading.Event = field(default_factory=threading.Event)
    failures: list[BaseException] = field(default_factory=list)


def chosen_threads() -> int | None:
    """The thread count that the user asked for, if any."""
    return _threads.get()


def thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _threads.get() or usable or 1


@contextmanager
def use_threads(count: int | None) -> Iterator[None]:
    """Run afinar's work in this block on `count` threads; None means one for each core."""
    token = _threads.set(count)
    try:
        yield
    finally:
        _threads.reset(token)


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`[function(item) for item in items]` on all threads. The first failure stops the rest."""
    if crew := getattr(_worker, "crew", None):
        return _share(crew, function, items)
    keep_tile_buffers()
    size = thread_count()
    with ThreadPoolExecutor(size, "afinar") as pool:
        crew = _Crew(pool, size)
        try:
            # The calling thread only waits, so that Ctrl-C reaches it at once.
            return pool.submit(_share, crew, function, items).result()
        except CancelledError:
            raise crew.failures[0] from None
        finally:
            crew.stop.set()


def _share(crew: _Crew, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    pending = deque(enumerate(items))
    results: dict[int, R] = {}

    def drain() -> None:
        _worker.crew = crew
        while not crew.stop.is_set():
            try:
                index, item = pending.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as failure:
                crew.failures.append(failure)
                crew.stop.set()

    # A cancelled helper stays in the pool's queue, and must not keep this call's data alive.
    offer = [drain]
    helpers = [crew.pool.submit(lambda: offer[0]()) for _ in range(min(crew.size, len(items)) - 1)]
    drain()
    wait([helper for helper in helpers if not helper.cancel()])
    offer.clear()
    if crew.stop.is_set():
        raise CancelledError
    return [results.pop(index) for index in range(len(items))]


def once(compute: Callable[[], R]) -> Callable[[], R]:
    """A function that runs `compute` on its first call, from any thread, and keeps the result."""
    lock = threading.Lock()
    kept: list[R] = []

    def result() -> R:
        if not kept:
            with lock:
                if not kept:
                    kept.append(compute())
        return kept[0]

    return result
