"""`afinar chat`."""

import importlib
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from afinar.api.chat import RESET, ChatOptions, ChatReport, chat
from afinar.cli.command import Command
from afinar.cli.generate import show
from afinar.cli.text import printable

_QUIT = ("/exit", "/quit", "/bye")
_HELP = (
    f"Ctrl-C ends an answer, {RESET} the conversation, and /exit or Ctrl-D the program. "
    "A line that ends in \\ goes on."
)


def _typed() -> Iterator[str]:
    """Read once the model is loaded."""
    if is_terminal := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):  # which gives `input` editing, and earlier lines on the arrows
            importlib.import_module("readline")
        print(_HELP)
    lines: list[str] = []
    while True:
        try:
            line = input(("… " if lines else "\n> ") if is_terminal else "")
        except (EOFError, KeyboardInterrupt) as end:
            print(end="\n" if is_terminal else "")
            if isinstance(end, EOFError) or not is_terminal:
                return
            lines.clear()
            continue
        if line.strip() in _QUIT:
            return
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            turn, lines = "\n".join(lines), []
            if turn.strip():
                yield turn


def converse(**values: Any) -> ChatReport:
    """Other signals than Ctrl-C end the program at once, since it has nothing to save."""
    others = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    handlers = {each: signal.signal(each, signal.SIG_DFL) for each in others}
    try:
        return chat(**values, turns=_typed())
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)


def render(report: ChatReport) -> None:
    for message in report.messages:
        print(("> " if message["role"] == "user" else "") + printable(message["content"]))


COMMAND = Command(
    ChatOptions, converse, render, stream=lambda **values: converse(**values, on_text=show)
)
