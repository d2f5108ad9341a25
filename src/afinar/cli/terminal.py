"""Outliving the terminal or the pipe that a command was started on."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from typing import Any, TextIO, cast


def open_closed_streams() -> None:
    """After `2>&-`, the next file to be opened would get that number, and libraries' warnings."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w" if number else "r"))  # noqa: PTH123, SIM115


@contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Work goes on when nobody is left to tell of it."""
    with ExitStack() as stack:
        stack.enter_context(redirect_stderr(forgiving(sys.stderr)))
        # A polite kill unwinds as Ctrl-C does, so that temporary files are removed.
        handlers: dict[int, Any] = {signal.SIGTERM: signal.default_int_handler}
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            handlers[signal.SIGHUP] = lambda *_: None  # not SIG_IGN, or `train` would not hear it
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def forgiving(stream: TextIO) -> TextIO:
    """`stream`, but that what cannot be written to it is dropped."""
    return cast(TextIO, _Forgiving(stream))


def discard(stream: TextIO) -> None:
    """Python flushes it again at exit, where a failure would change the status."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            discard(self._stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
