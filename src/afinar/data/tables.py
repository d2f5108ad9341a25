"""Finding the header among the lines of a table, and the records below it."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from afinar.data.layouts import Columns, find_layout, main_columns, parts_found
from afinar.data.records import Record
from afinar.errors import InputError

_MOST_TITLE_LINES = 30
_LONGEST_NAME = 300


class Line(NamedTuple):
    place: str
    cells: list[str]


def find_headers(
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
        used_names(
            next(line for line in top if width(line.cells) >= _usual_width(top)), columns, path
        )
    for header in headers.values():
        used_names(header, columns, path)
    return headers


def _header(top: list[Line], columns: Columns) -> Line | None:
    best = max(top, key=lambda line: fit(line.cells, columns))
    parts, is_wide = fit(best.cells, columns)
    # One cell of data may well say "text". It is no header if a line as wide comes before it.
    above = (width(cells) for _, cells in top[: top.index(best)])
    is_data = parts == 1 and is_wide and max(above, default=0) >= width(best.cells)
    return best if parts and not is_data else None


def fit(cells: list[str], columns: Columns) -> tuple[int, bool]:
    """How much a line looks like a header. A title can be the one word "Text"."""
    names = (name for name in _names(cells) if len(name) <= _LONGEST_NAME)
    return min(parts_found(names, columns), 2), width(cells) > 1


def used_names(header: Line, columns: Columns, path: Path) -> list[str]:
    try:
        return list(find_layout(_names(header.cells), columns).values())
    except InputError as error:
        raise InputError(f"{path}, {header.place}: {error}.") from None


def main_places(header: Line, columns: Columns) -> list[int]:
    names = _names(header.cells)
    return list(map(names.index, main_columns(find_layout(names, columns))))


def last_name(cells: list[str]) -> int:
    """How many columns a header has, up to the last that is named."""
    return max(count for count, name in enumerate(_names(cells), 1) if name)


def _names(cells: list[str]) -> tuple[str, ...]:
    return tuple(cell.strip().strip('"\ufeff') for cell in cells)


def width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_width(lines: list[Line]) -> int:
    return statistics.median_high(width(cells) for _, cells in lines)


def _filled(lines: Iterable[Line]) -> Iterator[Line]:
    """Leaves out blank lines, and the fence around a table that was copied from a chat."""
    return (line for line in lines if width(line.cells) and line.cells != ["```"])


def records(lines: Iterator[Line], header_place: str, columns: Columns) -> Iterator[Record]:
    """A line with nothing in the columns that are read, such as a total, is not a row."""
    header = next(cells for place, cells in lines if place == header_place)
    names, last = _names(header), last_name(header)
    read = main_columns(find_layout(names, columns))
    for place, cells in _filled(lines):
        values = dict(itertools.zip_longest(names, cells[:last], fillvalue=""))
        if width(cells[last:]):
            problem = f"it has more cells than the header's {last}; is a delimiter not in quotes?"
            yield Record(place, {}, problem)
        elif _names(cells) == names:
            continue  # files that were joined end to end each bring their header
        elif columns.are_written_again or any(values[name].strip() for name in read):
            yield Record(place, values)
