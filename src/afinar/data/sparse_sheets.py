"""Closing the gaps in an xlsx file's sheets, since calamine holds every cell up to the last one.

One stray space in Z1048576 would take it a gigabyte, and one in the last column all memory.
"""

import bisect
import io
import itertools
import re
import zipfile
from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from afinar import limits
from afinar.formats.archive import Archive

_SHEET = re.compile(r"xl/worksheets/[^/]+\.xml")
_FILLED = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]{1,3})(\d{1,9})[^<>]*(?<!/)>""")
_PLACE = re.compile(rb"""(<(?:\w+:)?(?:c|row|mergeCell)\s[^<>]*?\br(?:ef)?=["'])([A-Z\d:]{1,26})""")
_CORNER = re.compile(rb"([A-Z]*)(\d+)")
_FEW_CELLS = 1 << 20
_LETTERS = [
    "".join(letters).encode()
    for length in (1, 2, 3)
    for letters in itertools.product(ascii_uppercase, repeat=length)
]
_COLUMNS = {letters: number for number, letters in enumerate(_LETTERS, 1)}


class Compacted(NamedTuple):
    file: io.BytesIO
    numbers: Sequence[int]
    """The number that each of its rows had."""


def compacted(archive: Archive) -> Compacted | None:
    """The workbook with only the rows and columns that hold something, if that saves much."""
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

    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as copy:
        for name in archive.entries:
            content = _entry(archive, name)
            if _SHEET.fullmatch(name):
                content = _PLACE.sub(lambda at: at[1] + _CORNER.sub(moved, at[2]), content)
            copy.writestr(name, content)
    file.seek(0)
    return Compacted(file, kept_rows)


def _entry(archive: Archive, name: str) -> bytes:
    return archive.read(name, archive.entries[name].file_size)
