"""Calls of the same code that go forward together, from one stopping place to the next.

They are greenlets, which take turns on one thread: a generator could not stop inside a library's
code, and threads would each start a pool of their own in torch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet


class Lockstep:
    def __init__(self, calls: Sequence[Callable[[], object]]) -> None:
        self._runs = [greenlet(partial(_to_the_end, call)) for call in calls]
        self.place: Any = None
        """Where they all wait. None if they have ended, or have parted ways."""
        self.values: list[Any] = []
        """What each of them brought there."""

    def advance(self) -> None:
        self.values = []
        places = set()
        for run in self._runs:
            place, value = run.switch()
            places.add(place)
            self.values.append(value)
        self.place = places.pop() if len(places) == 1 else None

    def __enter__(self) -> "Lockstep":
        return self

    def __exit__(self, *_: object) -> None:
        for run in reversed(self._runs):
            run.throw()


def wait(place: object, value: object = None) -> None:
    """Stop, inside one of the calls, until all have had their turn."""
    parent = getcurrent().parent
    assert parent is not None, "only a call in a Lockstep waits"
    parent.switch((place, value))


def _to_the_end(call: Callable[[], object]) -> tuple[None, object]:
    return None, call()
