"""Numbers and names as a terminal should show them."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from afinar.wording import size as size

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Text from a file, with the control characters that could steer a terminal spelt out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def in_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def line_width() -> int:
    """A log's lines may be of any length."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def wrote(output: object, dry_run: bool, seconds: float | None = None) -> str:
    if dry_run:
        return f"Would write {printable(output)}"
    return f"Wrote {printable(output)}" + ("" if seconds is None else f" in {duration(seconds)}")


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def estimate(value: float, error: float | None, spec: str) -> str:
    """A value and its standard error in the format `spec`, such as 12.5% ±1.2."""
    return f"{value:{spec}}" + ("" if error is None else f" ±{error:{spec}}".removesuffix("%"))


def file_titles(files: Sequence[str]) -> Sequence[str]:
    """Their stems, if those tell them apart."""
    stems = [PurePath(file).stem for file in files]
    return stems if len(set(stems)) == len(stems) else files


class Table(str):
    """A table as it is printed, which still has its cells for whoever makes HTML of it."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """A table whose first `left` columns are text, and whose others are numbers."""
    titles = [printable(title).split("\n") for title in header]
    height = max(map(len, titles))
    heading = list(zip(*([""] * (height - len(lines)) + lines for lines in titles), strict=True))
    body = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*heading, *body, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = (
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        return "  ".join(padded).rstrip()

    rule = "─" * (sum(widths) + 2 * (len(widths) - 1))
    table = Table("\n".join([*map(line, heading), rule, *map(line, body), ""]))
    table.header, table.rows, table.left = ["\n".join(lines) for lines in titles], body, left
    sys.stdout.write(table)
