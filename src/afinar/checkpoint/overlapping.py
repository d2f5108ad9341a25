"""Changing a setting of the whole process, when calls on several threads may overlap.

If each call saved and restored it, the second would save the first one's value, and might leave
that in place for good.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

T = TypeVar("T")


def overlapping(
    make: Callable[[], AbstractContextManager[T]],
) -> Callable[[], AbstractContextManager[T]]:
    """A context that the first caller enters, the others share, and the last one leaves."""
    lock, stack = threading.Lock(), ExitStack()
    shares: list[T] = []

    @contextmanager
    def share() -> Iterator[T]:
        with lock:
            value = shares[0] if shares else stack.enter_context(make())
            shares.append(value)
        try:
            yield value
        finally:
            with lock:
                shares.pop()
                if not shares:
                    stack.close()

    return share
