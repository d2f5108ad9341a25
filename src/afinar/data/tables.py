"""Records from CSV, spreadsheets and Parquet. A cell stays text: "007" is no number."""

import csv
import datetime
import importlib
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from afinar.data.decoding import TextFile
from afinar.data.layouts import Columns, find_layout, parts_found
from afinar.data.records import Record
from afinar.errors import InputError, install_hint

Line = tuple[str, list[str]]
"""A place, and the cells there."""

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 30
_LONGEST_NAME = 300
_LONGEST_CELL = 2**31 - 1
_PARQUET_ROWS = 256


def read_delimited(source: TextFile, columns: Columns) -> Iterator[Record]:
    """The delimiter is the one that makes the best header, which no count of commas can mislead."""
    delimiters = "\t" + _DELIMITERS if ".tsv" in source.path.suffixes else _DELIMITERS
    readings = {mark: partial(_split, source, mark) for mark in delimiters}
    headers = _headers(readings, columns, source.path)
    mark = max(headers, key=lambda mark: _fit(headers[mark][1], columns))
    header = headers[mark]
    padded = len(header[1]) > 1 and all(cell.startswith(" ") for cell in header[1][1:] if cell)
    settings: dict[str, Any] = {"skipinitialspace": padded, "strict": True}
    if mark == "\t" and not _is_well_quoted(source):
        settings["quoting"] = csv.QUOTE_NONE
    return _records(_split(source, mark, **settings), header[0])


def has_tabbed_header(source: TextFile, columns: Columns) -> bool:
    """Excel saves a table as "Unicode Text", with the suffix .txt."""
    with source.open() as file:
        cells = file.readline(1000).split("\t")
    return len(cells) > 1 and _fit(cells, columns)[0] > 0


def _is_well_quoted(source: TextFile) -> bool:
    """Spreadsheets quote a TSV file's cells. Scripts seldom do, and their quotes are only text."""
    try:
        return all(True for _ in _split(source, "\t", strict=True))
    except InputError:
        return False


def _split(source: TextFile, delimiter: str, **settings: Any) -> Iterator[Line]:
    csv.field_size_limit(_LONGEST_CELL)
    with source.open() as file:
        reader, start = csv.reader(file, delimiter=delimiter, **settings), 1
        try:
            for cells in reader:
                yield f"line {start}", cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{source.path}, line {start}: a quoted cell does not end as it should ({error}). "
                'Inside such a cell, write each " twice.'
            ) from None


def read_workbook(path: Path, columns: Columns) -> Iterator[Record]:
    """The one visible sheet that has the columns. Notes may fill the others."""
    calamine = _library("python_calamine", path)
    with _blaming(path, "a spreadsheet"), path.open("rb") as file:
        book = calamine.CalamineWorkbook.from_filelike(file)
        sheets = {
            sheet.name: book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            for sheet in book.sheets_metadata
            if sheet.visible == calamine.SheetVisibleEnum.Visible
        }

    def lines(name: str) -> Iterator[Line]:
        for number, values in enumerate(sheets[name], 1):
            yield f"sheet '{name}', row {number}", [_as_typed(value) for value in values]

    headers = _headers({name: partial(lines, name) for name in sheets}, columns, path)
    if len(headers) > 1:
        raise InputError(
            f"{path} has rows in each of the sheets {list(headers)}. Hide or delete all but one."
        )
    [(name, (place, _))] = headers.items()
    return _records(lines(name), place)


def _as_typed(value: Any) -> str:
    """A spreadsheet keeps 7 as a float, and a day as a time."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).replace("\r\n", "\n")


def read_parquet(path: Path, columns: Columns) -> Iterator[Record]:
    parquet = _library("pyarrow.parquet", path)
    with (
        _blaming(path, "Parquet"),
        parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file,
    ):
        names = file.schema_arrow.names
        used = _used(("its columns", names), columns, path)
        wanted = names if columns.task == "predict" else used  # predictions keep every column
        batches = file.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False)
        values = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(values, 1):
            yield Record(f"row {number}", dict.fromkeys(names) | row)


def _library(name: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"Reading {path} needs {name}. {install_hint('train')}") from None


@contextmanager
def _blaming(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged file can end in any type of exception
        raise InputError(f"{path} cannot be read as {kind}: {error}") from None


def _headers(
    readings: Mapping[str, Callable[[], Iterator[Line]]], columns: Columns, path: Path
) -> dict[str, Line]:
    """The header of each reading that has one, below any title."""
    tops = {
        name: top
        for name, lines in readings.items()
        if (top := list(itertools.islice(_filled(lines()), _MOST_TITLE_LINES)))
    }
    if not tops:
        raise InputError(f"{path} has no rows.")
    headers = {name: header for name, top in tops.items() if (header := _header(top, columns))}
    if not headers:  # the line that is likeliest to be meant as one, for the message
        top = max(tops.values(), key=_usual_width)
        _used(next(line for line in top if _width(line[1]) >= _usual_width(top)), columns, path)
    for header in headers.values():
        _used(header, columns, path)
    return headers


def _header(top: list[Line], columns: Columns) -> Line | None:
    best = max(top, key=lambda line: _fit(line[1], columns))
    parts, is_wide = _fit(best[1], columns)
    # One cell of data may well say "text". It is no header if a line as wide comes before it.
    above = (_width(cells) for _, cells in top[: top.index(best)])
    is_data = parts == 1 and is_wide and max(above, default=0) >= _width(best[1])
    return best if parts and not is_data else None


def _fit(cells: list[str], columns: Columns) -> tuple[int, bool]:
    """How much a line looks like a header. A title can be the one word "Text"."""
    names = (name for name in _names(cells) if len(name) <= _LONGEST_NAME)
    return min(parts_found(names, columns), 2), _width(cells) > 1


def _used(header: Line, columns: Columns, path: Path) -> list[str]:
    try:
        return list(find_layout(_names(header[1]), columns).values())
    except InputError as error:
        raise InputError(f"{path}, {header[0]}: {error}.") from None


def _names(cells: list[str]) -> tuple[str, ...]:
    return tuple(cell.strip().strip('"\ufeff') for cell in cells)


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_width(lines: list[Line]) -> int:
    return statistics.median_high(_width(cells) for _, cells in lines)


def _filled(lines: Iterable[Line]) -> Iterator[Line]:
    """Leaves out blank lines, and the fence around a table that was copied from a chat."""
    return (line for line in lines if _width(line[1]) and line[1] != ["```"])


def _records(lines: Iterator[Line], header_place: str) -> Iterator[Record]:
    names = _names(next(cells for place, cells in lines if place == header_place))
    width = max(index for index, name in enumerate(names, 1) if name)
    for place, cells in _filled(lines):
        if _width(cells[width:]):
            problem = f"it has more cells than the header's {width}; is a delimiter not in quotes?"
            yield Record(place, {}, problem)
        elif _names(cells) != names:  # files that were joined end to end each bring their header
            yield Record(place, dict(itertools.zip_longest(names, cells[:width], fillvalue="")))
