"""Records from CSV and TSV files. A cell stays text: "007" is no number."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from afinar.data import tables
from afinar.data.decoding import TextFile
from afinar.data.layouts import Columns
from afinar.data.records import Records
from afinar.errors import InputError

_DELIMITERS = ",;\t|"
_LONGEST_CELL = 2**31 - 1
_CELL_WITH_ESCAPES = re.compile(r'"[^"]*(?:""[^"]*)+"')


class _QuoteError(InputError):
    def __init__(self, source: TextFile, line: int, cause: csv.Error) -> None:
        self.line = line
        super().__init__(
            f"{source.path}, line {line}: a quoted cell does not end as it should ({cause}). "
            'Inside such a cell, write each " twice.'
        )


def open_delimited(source: TextFile, columns: Columns) -> Records:
    """The delimiter is the one that makes the best header, which no count of commas can mislead."""
    delimiters = "\t" + _DELIMITERS if ".tsv" in source.path.suffixes else _DELIMITERS
    readings = {mark: partial(_split, source, mark) for mark in delimiters}
    headers = tables.find_headers(readings, columns, source.path)
    mark = max(headers, key=lambda mark: tables.fit(headers[mark].cells, columns))
    place, names = headers[mark]
    padded = len(names) > 1 and all(name.startswith(" ") for name in names[1:] if name)
    settings: dict[str, Any] = {"skipinitialspace": padded, "strict": True}
    warnings: tuple[str, ...] = ()
    if mark == "\t" and (line := _first_plain_quote(source, place)):
        settings["quoting"] = csv.QUOTE_NONE
        warnings = (
            f'{source.path} does not quote its cells (see line {line}), so each " is text.',
        )
    return Records(
        lambda: tables.records(_split(source, mark, **settings), place, columns), warnings
    )


def has_tabbed_header(source: TextFile, columns: Columns) -> bool:
    """Excel saves a table as "Unicode Text", with the suffix .txt."""
    with source.open() as file:
        cells = file.readline(1000).split("\t")
    return len(cells) > 1 and tables.fit(cells, columns)[0] > 0


def _first_plain_quote(source: TextFile, header_place: str) -> int | None:
    """Spreadsheets quote a TSV file's cells. Scripts seldom do, and their quotes are only text.

    A file with signs of both is damaged, and is refused.
    """
    try:
        for _ in _split(source, "\t", strict=True):
            pass
    except _QuoteError as error:
        for place, cells in _split(source, "\t", quoting=csv.QUOTE_NONE):
            quoted_name = place == header_place and any(cell.startswith('"') for cell in cells)
            if quoted_name or any(map(_CELL_WITH_ESCAPES.fullmatch, cells)):
                raise
        return error.line
    return None


def _split(source: TextFile, delimiter: str, **settings: Any) -> Iterator[tables.Line]:
    csv.field_size_limit(_LONGEST_CELL)
    with source.open() as file:
        reader, start = csv.reader(file, delimiter=delimiter, **settings), 1
        try:
            for cells in reader:
                yield tables.Line(f"line {start}", cells)
                start = reader.line_num + 1
        except csv.Error as error:
            raise _QuoteError(source, start, error) from None
