"""The rows of a data file, checked once and then read again whenever they are wanted."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from afinar import progress
from afinar.data.contents import Message, Row, is_answer, make_row
from afinar.data.decoding import WINDOWS, TextFile
from afinar.data.delimited import has_tabbed_header, open_delimited
from afinar.data.json_files import read_json
from afinar.data.labels import in_order, respellings
from afinar.data.layouts import Columns, Kind, find_layout
from afinar.data.parquet import open_parquet
from afinar.data.plain_text import text_lines, text_pieces
from afinar.data.records import Record, Source
from afinar.data.workbooks import open_workbook
from afinar.errors import InputError, refuse_any
from afinar.storage.disk import watch

__all__ = ["Columns", "Message", "Row", "Rows", "is_answer", "read_rows"]

_BINARY_FORMATS = {
    b"PAR1": open_parquet,
    b"PK\x03\x04": open_workbook,  # xlsx and ods
    b"\xd0\xcf\x11\xe0": open_workbook,  # xls
}
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw")
_START = 1 << 16
_MOST_PROBLEMS = 1000

Reader = Callable[[], Iterator[Row | str]]
"""Gives each row of a file, or what is wrong with it."""


@dataclass(frozen=True)
class Rows:
    """Only a spreadsheet's are held in memory. A text file's are the pieces of its text."""

    path: Path
    kind: Kind
    count: int
    labels: tuple[str, ...]
    """The labels that occur, in an order that does not depend on that of the rows."""
    columns: dict[str, bool]
    """The names that occur, and whether each is read."""
    warnings: list[str]
    reader: Reader
    check_unchanged: Callable[[], None]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Row]:
        for row in self.reader():
            self.check_unchanged()
            if isinstance(row, str):
                raise InputError(f"{self.path} changed while it was being read.")
            yield row
        self.check_unchanged()


def read_rows(path: Path, columns: Columns | None = None) -> Rows:
    """Check a whole file, and list its bad rows together."""
    with progress.waiting(f"Checking {path}"):
        return _checked(path, columns or Columns())


def _checked(path: Path, columns: Columns) -> Rows:
    check_unchanged = watch(path)
    reader, warnings = _reader(path, columns)
    problems: list[str] = []
    labels: dict[str, str] = {}  # where each first occurs
    headers: dict[tuple[str, ...], None] = {}
    first, count, padded = None, 0, ""
    for row in reader():
        if isinstance(row, str):
            problems.append(row)
        elif bool(row.messages) != bool((first := first or row).messages):
            what = "a conversation" if row.messages else "plain text"
            problems.append(f"{_line(row, path)}: it is {what}, unlike {_line(first, path)}")
        else:
            count += 1
            if row.label:
                labels.setdefault(row.label, _line(row, path))
            headers[tuple(row.record)] = None
            if not padded and any(map(_ends_in_space, filter(is_answer, row.messages))):
                padded = row.place
        if len(problems) == _MOST_PROBLEMS:
            break
    check_unchanged()
    if first is None and len({problem.partition(": ")[2] for problem in problems}) == 1:
        raise InputError(f"{path}, {problems[0]}.")
    names = in_order(labels)
    if columns.task == "classify":
        problems += [
            f"{labels[b]}: the label '{b}' is spelt '{a}' at {labels[a]}"
            for a, b in respellings(names)
        ]
    refuse_any(problems, f"{path} has rows that cannot be used")
    if first is None:
        raise InputError(f"{path} has no rows.")
    if padded:
        warnings.append(
            f"{padded}: the answer ends with a space, which counts as part of it. "
            "Later rows may too."
        )
    kind: Kind = "classify" if columns.task != "generate" else "chat" if first.messages else "text"
    used = {name for header in headers if header for name in find_layout(header, columns).values()}
    found = {name: name in used for header in headers for name in header if name}
    return Rows(path, kind, count, names, found, warnings, reader, check_unchanged)


def _ends_in_space(message: Message) -> bool:
    return message["content"][-1] in " \t\xa0"


def _line(row: Row, path: Path) -> str:
    return row.place.removeprefix(f"{path}, ")


def _reader(path: Path, columns: Columns) -> tuple[Reader, list[str]]:
    """The content tells the format where it can, and the suffix tells a table from prose."""

    def of(source: Source) -> tuple[Reader, list[str]]:
        return lambda: (_row(each, columns, path) for each in source.records()), [*source.warnings]

    with path.open("rb") as file:
        binary = _BINARY_FORMATS.get(file.read(4))
    if columns.sheet is not None and binary is not open_workbook:
        raise InputError(f"{path} is not a spreadsheet, so it has no sheet '{columns.sheet}'.")
    if binary:
        return of(binary(path, columns))
    source = TextFile.at(path)
    with source.open() as text:
        start = text.read(_START).lstrip()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    _check_is_data(path, start, suffix)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'(\[\s*)?\{\s*"', start):
        reader, warnings = of(Source(partial(read_json, source, columns)))
    elif suffix not in _TEXT_SUFFIXES or has_tabbed_header(source, columns):
        reader, warnings = of(open_delimited(source, columns))
    elif columns == Columns("predict"):
        reader, warnings = of(Source(partial(text_lines, source)))
    elif columns == Columns():
        reader, warnings = partial(text_pieces, source), []
    else:
        raise InputError(f"{path} is plain text, which has no columns or labels.")
    if source.encoding == WINDOWS:
        warnings.append(f"{path} is not UTF-8, and was read as Windows-1252.")
    return reader, warnings


def _check_is_data(path: Path, start: str, suffix: str) -> None:
    if "\0" in start:
        raise InputError(f"{path} has NUL bytes, so it is not text; nor a spreadsheet or Parquet.")
    if start.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix not in _TEXT_SUFFIXES and re.match(r"<!doctype html|<html", start, re.IGNORECASE):
        raise InputError(f"{path} is a web page, not the data. Download the raw file.")


def _row(record: Record, columns: Columns, path: Path) -> Row | str:
    if record.problem:
        return f"{record.place}: {record.problem}"
    try:
        return make_row(record.values, columns, f"{path}, {record.place}")
    except InputError as error:
        return f"{record.place}: {error}"
