"""The rows of one data file, in whichever format it has."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from afinar.data.contents import Row, make_row
from afinar.data.decoding import TextFile
from afinar.data.delimited import has_tabbed_header, open_delimited
from afinar.data.json_files import read_json
from afinar.data.layouts import Columns
from afinar.data.parquet import open_parquet
from afinar.data.plain_text import text_lines, text_pieces
from afinar.data.records import Record, Records
from afinar.data.workbooks import open_workbook
from afinar.errors import InputError
from afinar.storage.disk import watch

DOCUMENT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".raw")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
BINARY_SUFFIXES = (".parquet", ".xlsx", ".xls", ".ods")
TABLE_SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", *BINARY_SUFFIXES)

_BINARY_FORMATS = {
    b"PAR1": open_parquet,
    b"PK\x03\x04": open_workbook,  # xlsx and ods
    b"\xd0\xcf\x11\xe0": open_workbook,  # xls
}
_START = 1 << 16


class BadRow(NamedTuple):
    place: str
    problem: str


class Reader(NamedTuple):
    rows: Callable[[], Iterator[Row | BadRow]]
    """Each call starts again from the first."""
    warnings: tuple[str, ...] = ()


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def open_file(path: Path, columns: Columns) -> Reader:
    """Its rows stop with an error once the file has changed."""
    check_unchanged = watch(path)
    reader = _reader(path, columns)

    def rows() -> Iterator[Row | BadRow]:
        for row in reader.rows():
            check_unchanged()
            yield row
        check_unchanged()

    return reader._replace(rows=rows)


def from_records(records: Records, columns: Columns, name: object) -> Reader:
    def row(record: Record) -> Row | BadRow:
        place = f"{name}, {record.place}"
        if record.problem:
            return BadRow(place, record.problem)
        try:
            return make_row(record.values, columns, place)
        except InputError as error:
            return BadRow(place, str(error))

    return Reader(lambda: map(row, records.read()), records.warnings)


def _reader(path: Path, columns: Columns) -> Reader:
    """The content tells the format where it can, and the suffix tells a table from prose."""
    with path.open("rb") as file:
        binary = _BINARY_FORMATS.get(file.read(4))
    if columns.sheet is not None and binary is not open_workbook:
        raise InputError(f"{path} is not a spreadsheet, so it has no sheet '{columns.sheet}'.")
    if binary:
        return from_records(binary(path, columns), columns, path)
    source, suffix = TextFile.at(path, columns.encoding), suffix_of(path.name)
    with source.open() as text:
        start = text.read(_START).lstrip()
    _check_is_data(path, start, suffix)
    unnamed = replace(columns, encoding=None)
    if suffix in _JSON_SUFFIXES or re.match(r'(\[\s*)?\{\s*"', start):
        reader = from_records(Records(partial(read_json, source, columns)), columns, path)
    elif suffix not in DOCUMENT_SUFFIXES or has_tabbed_header(source, columns):
        reader = from_records(open_delimited(source, columns), columns, path)
    elif unnamed in (Columns("predict"), Columns(asks=True)):
        reader = from_records(Records(partial(text_lines, source)), columns, path)
    elif unnamed == Columns():
        reader = Reader(partial(text_pieces, source))
    else:
        raise InputError(f"{path} is plain text, which has no columns or labels.")
    return reader._replace(warnings=(*reader.warnings, *source.warnings))


def _check_is_data(path: Path, start: str, suffix: str) -> None:
    if "\0" in start:
        raise InputError(f"{path} has NUL bytes, so it is not text; nor a spreadsheet or Parquet.")
    if start.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix not in DOCUMENT_SUFFIXES and re.match(r"(?i)<!doctype html|<html", start):
        raise InputError(f"{path} is a web page, not the data. Download the raw file.")
