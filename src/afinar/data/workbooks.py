"""Records from spreadsheets: xlsx, xls and ods."""

import datetime
import sys
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from afinar.data import tables
from afinar.data.layouts import Columns, plain
from afinar.data.records import Records, reading_with
from afinar.data.sparse_sheets import compacted
from afinar.errors import InputError, suggestion
from afinar.formats.archive import Archive

_Corner = tuple[int, int]
"""A row and a column, from 0."""


@dataclass(frozen=True)
class _Sheet:
    name: str
    cells: list[list[str]]
    merged: list[tuple[_Corner, _Corner]]
    numbers: Sequence[int]
    """Of its rows, as the user sees them."""

    def lines(self) -> Iterator[tables.Line]:
        for number, cells in zip(self.numbers, self.cells, strict=False):
            if cells:
                yield tables.Line(f"sheet '{self.name}', row {number}", cells)

    def unmerge(self, header: tables.Line, read: Sequence[int]) -> None:
        """A cell that is merged down belongs to each of its rows. One that is merged across the
        columns that are `read` is a heading or a footnote, and belongs to none."""
        header_row = self.cells.index(header.cells)
        for (top, left), (bottom, right) in self.merged:
            if top == header_row:
                for cells in self.cells[top + 1 : bottom + 1]:
                    cells.clear()
            elif top > header_row and left <= min(read) < max(read) <= right:
                for cells in self.cells[top : bottom + 1]:
                    cells.clear()
            elif top > header_row:
                for cells in self.cells[top + 1 : bottom + 1]:
                    if tables.width(cells) and left < len(self.cells[top]):
                        cells[left] = self.cells[top][left]

    def drop_margin(self, header: tables.Line) -> None:
        """Cells beyond the last name are notes. Only in CSV could they be half of a split cell."""
        last = tables.last_name(header.cells)
        for cells in self.cells:
            del cells[last:]

    def holds_table(self) -> bool:
        """Notes are seldom more than a column, or a few lines."""
        return sum(tables.width(cells) > 1 for cells in self.cells) > 2


def open_workbook(path: Path, columns: Columns) -> Records:
    """The sheet that was named, or else the one visible sheet that has the columns."""
    sheets = _sheets(path, columns.sheet)
    headers = tables.find_headers({name: sheets[name].lines for name in sheets}, columns, path)
    if len(headers) > 1:
        raise InputError(
            f"{path} has rows in each of the sheets {list(headers)}. Choose one with --sheet."
        )
    [(name, header)] = headers.items()
    sheet = sheets.pop(name)
    sheet.unmerge(header, tables.main_places(header, columns))
    sheet.drop_margin(header)
    warnings: tuple[str, ...] = ()
    if others := [other.name for other in sheets.values() if other.holds_table()]:
        warnings = (
            f"{path}: the rows are those of the sheet '{name}', which has the columns, and not of "
            f"{others}. --sheet names one.",
        )
    return Records(lambda: tables.records(sheet.lines(), header.place, columns), warnings)


def _sheets(path: Path, named: str | None) -> dict[str, _Sheet]:
    with (
        reading_with("python_calamine", path, "a spreadsheet") as calamine,
        path.open("rb") as file,
    ):
        smaller = compacted(Archive(path)) if zipfile.is_zipfile(path) else None
        content, numbers = smaller or (file, lambda _: range(1, sys.maxsize))
        book = calamine.CalamineWorkbook.from_filelike(content)
        visible = calamine.SheetVisibleEnum.Visible
        if named is None:
            names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
        elif not (names := [name for name in book.sheet_names if plain(name) == plain(named)]):
            raise InputError(
                f"{path} has no sheet '{named}', only {book.sheet_names}."
                + suggestion(named, book.sheet_names)
            )
        elif named in names:
            names = [named]
        return {
            name: _read(book.get_sheet_by_name(name), numbers(book.sheet_names.index(name)))
            for name in names
        }


def _read(sheet: Any, numbers: Sequence[int]) -> _Sheet:
    rows = sheet.to_python(skip_empty_area=False)
    cells = [[*map(_as_typed, row)] if row.count("") < len(row) else [] for row in rows]
    return _Sheet(sheet.name, cells, sheet.merged_cell_ranges or [], numbers)


def _as_typed(value: Any) -> str:
    """A spreadsheet keeps 7 as a float, and a day as a time."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return format(Decimal(f"{value:.15g}"), "f")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return _trimmed(str(value).replace("\r\n", "\n"))


def _trimmed(text: str) -> str:
    """Nobody sees the spaces around a cell, and a model would learn them. Several lines may be
    code, whose first is indented like the rest."""
    text = text.rstrip()
    return text if "\n" in text and text.partition("\n")[0].strip() else text.lstrip()
