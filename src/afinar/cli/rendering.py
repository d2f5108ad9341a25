"""A report as text or HTML for Python, made from what its command would print."""

import html
import io
import itertools
import sys
import threading
import typing
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout

from afinar.api.commands import COMMANDS
from afinar.cli.command import command_named, warning_lines
from afinar.cli.text import Table

_CAPTURING = threading.RLock()


def as_text(report: object) -> str:
    return "".join(_printed(report)).strip("\n")


def as_html(report: object) -> str:
    blocks = []
    for is_table, pieces in itertools.groupby(_printed(report), lambda p: isinstance(p, Table)):
        if is_table:
            blocks += [_html_table(table) for table in pieces if isinstance(table, Table)]
        elif text := "".join(pieces).strip("\n"):
            blocks.append(f"<pre>{html.escape(text)}</pre>")
    # Or a notebook would set what lies between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _html_table(table: Table) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        sides = itertools.chain(["left"] * table.left, itertools.repeat("right"))
        return "".join(
            f'<{tag} style="text-align: {side}; white-space: pre">{html.escape(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=False)
        )

    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in table.rows)
    return f"<table><thead><tr>{row('th', table.header)}</tr></thead><tbody>{body}</tbody></table>"


def _printed(report: object) -> Sequence[str]:
    render = command_named(_command_of(report)).render
    with _CAPTURING, redirect_stdout(capture := _Capture()):
        for line in warning_lines(report):
            print(line)
        render(report)
    return capture.pieces


def _command_of(report: object) -> str:
    """The one whose report is nearest in kind."""
    kinds = {word: typing.get_args(row.report) or (row.report,) for word, row in COMMANDS.items()}
    return next(word for kind in type(report).__mro__ for word in kinds if kind in kinds[word])


class _Capture(io.StringIO):
    """Keeps what this thread prints, and passes on what the program's others do."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._thread, self._stdout = threading.get_ident(), sys.stdout

    def write(self, text: str) -> int:
        if threading.get_ident() != self._thread:
            return self._stdout.write(text)
        self.pieces.append(text)
        return len(text)
