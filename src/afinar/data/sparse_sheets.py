"""Closing the gaps in a workbook's sheets, since calamine holds every cell up to the last one.

One stray space in Z1048576 would take it a gigabyte, and one in the last column all memory.
"""

import bisect
import io
import itertools
import re
import zipfile
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from afinar import limits
from afinar.formats.archive import Archive

_SHEET = re.compile(r"xl/worksheets/[^/]+\.xml")
_FILLED = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]{1,3})(\d{1,9})[^<>]*(?<!/)>""")
_PLACE = re.compile(rb"""(<(?:\w+:)?(?:c|row|mergeCell)\s[^<>]*?\br(?:ef)?=["'])([A-Z\d:]{1,26})""")
_CORNER = re.compile(rb"([A-Z]*)(\d+)")
_ODS_CONTENT = "content.xml"
_ODS_PART = re.compile(
    rb"<table:table[ >]|(?P<row><table:table-row(?: [^<>]*)?>)"
    rb"(?P<empty>(?:\s*<table:table-cell(?![^<>]*value)[^<>]*/>)*\s*</table:table-row>)?"
)
_REPEATS = re.compile(rb' table:number-rows-repeated="(\d{1,18})"')
_LONG_RUN = 100
_FEW_CELLS = 1 << 20
_LETTERS = [
    "".join(letters).encode()
    for length in (1, 2, 3)
    for letters in itertools.product(ascii_uppercase, repeat=length)
]
_COLUMNS = {letters: number for number, letters in enumerate(_LETTERS, 1)}


class Compacted(NamedTuple):
    file: io.BytesIO
    numbers: Callable[[int], Sequence[int]]
    """For a sheet's index, the number that each of its rows had."""


def compacted(archive: Archive) -> Compacted | None:
    """None unless that saves much."""
    return _ods(archive) if _ODS_CONTENT in archive.entries else _xlsx(archive)


def _ods(archive: Archive) -> Compacted | None:
    """With one row for each long run of empty ones."""
    numbers: list[list[int]] = []
    last = 0

    def shortened(found: re.Match[bytes]) -> bytes:
        nonlocal last
        if not found["row"]:
            numbers.append([])
            last = 0
            return found[0]
        repeats = _REPEATS.search(found["row"])
        count = int(repeats[1]) if repeats else 1
        is_gap = count > _LONG_RUN and bool(found["empty"])
        kept = 1 if is_gap else count
        limits.sheet(0).check(len(numbers[-1]) + kept, f"A sheet of {archive.file.path}")
        numbers[-1].extend(range(last + 1, last + 1 + kept))
        last += count
        return _REPEATS.sub(b"", found[0]) if is_gap else found[0]

    content = _entry(archive, _ODS_CONTENT)
    if (smaller := _ODS_PART.sub(shortened, content)) == content:
        return None
    file = _rewritten(archive, lambda name, old: smaller if name == _ODS_CONTENT else old)
    return Compacted(file, numbers.__getitem__)


def _xlsx(archive: Archive) -> Compacted | None:
    """With only the rows and columns that hold something."""
    rows, columns, is_sparse = set[int](), set[int](), False
    for name in filter(_SHEET.fullmatch, archive.entries):
        cells = _FILLED.findall(_entry(archive, name))
        own_rows, own_columns = {int(n) for _, n in cells}, {_COLUMNS[each] for each, _ in cells}
        extent, used = (
            max(own_rows, default=0) * max(own_columns, default=0),
            len(own_rows) * len(own_columns),
        )
        is_sparse |= extent > 2 * used + _FEW_CELLS
        limits.sheet(len(cells)).check(used, f"A sheet of {archive.file.path}")
        rows, columns = rows | own_rows, columns | own_columns
    if not is_sparse:
        return None
    kept_rows, kept_columns = sorted(rows), sorted(columns)

    def moved(corner: re.Match[bytes]) -> bytes:
        """To the last kept row and column that are not beyond it."""
        row, column = bisect.bisect(kept_rows, int(corner[2])), _COLUMNS.get(corner[1])
        letters = _LETTERS[max(bisect.bisect(kept_columns, column), 1) - 1] if column else b""
        return b"%b%d" % (letters, max(row, 1))

    def changed(name: str, content: bytes) -> bytes:
        if not _SHEET.fullmatch(name):
            return content
        return _PLACE.sub(lambda at: at[1] + _CORNER.sub(moved, at[2]), content)

    return Compacted(_rewritten(archive, changed), lambda _: kept_rows)


def _rewritten(archive: Archive, change: Callable[[str, bytes], bytes]) -> io.BytesIO:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as copy:
        for name in archive.entries:
            copy.writestr(name, change(name, _entry(archive, name)))
    file.seek(0)
    return file


def _entry(archive: Archive, name: str) -> bytes:
    return archive.read(name, archive.entries[name].file_size)
