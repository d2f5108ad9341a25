"""Putting off Ctrl-C, SIGTERM and SIGHUP until a step has ended and been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from afinar import progress

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
"""Windows lacks the last."""


@contextmanager
def deferred_interruption() -> Iterator[list[int]]:
    """A list that collects the signals. If it holds any at the end, KeyboardInterrupt is raised.

    A second Ctrl-C does not wait. A second SIGTERM does: Slurm and torchrun each send one.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        with suppress(RuntimeError):  # the signal came in the middle of a print
            progress.say("Stopping after this step. Ctrl-C again stops at once.")

    is_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, note)
        for number in _SIGNALS
        if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt
