"""Records from JSON Lines, or from JSON documents, which are read an item at a time."""

import json
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import IO, Any

from afinar.data.decoding import TextFile
from afinar.data.layouts import Columns, parts_found
from afinar.data.records import Record

_BLOCK = 1 << 16
# Space, commas, comment lines, the fence around text that was copied from a chat, and the byte
# order marks of files that were joined end to end.
_BETWEEN_ITEMS = re.compile(r"(?:[\s,\ufeff]+|```\w*|(?:#|//).*\n)*")
_WHOLE_LINE = re.compile(r'\{ *".*(?:\},|[^\s,{\[]) *\n\s*\S')
_LONGEST_WORD = 10  # an error this near the end of a block may only be a cut `false` or escape


class _Decimal(float):
    """A number that remembers its spelling: an answer of 1.50 is not 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> "_Decimal":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __str__(self) -> str:
        return self.spelling


_DECODER = json.JSONDecoder(parse_float=_Decimal, strict=False)


def read_json(source: TextFile, columns: Columns) -> Iterator[Record]:
    """A file is JSON Lines if its first line opens an object and does not plainly go on."""
    with source.open() as file:
        start = file.read(_BLOCK)
    by_lines = _WHOLE_LINE.match(start, _next_item(start, 0))
    with source.open() as file:
        yield from _lines(file) if by_lines else _documents(file, columns)


def _next_item(text: str, at: int) -> int:
    gap = _BETWEEN_ITEMS.match(text, at)
    return gap.end() if gap else at


def _lines(file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if text := line[_next_item(line + "\n", 0) :].rstrip().removesuffix(","):
            try:
                yield _record(f"line {number}", _DECODER.decode(text))
            except (ValueError, RecursionError) as error:
                yield Record(f"line {number}", {}, f"not a JSON object on one line ({_why(error)})")


def _documents(file: IO[str], columns: Columns) -> Iterator[Record]:
    """Objects, in a list or not. After an error there is no telling where the next one starts."""
    text, at, line, in_list = "", 0, 1, False
    while True:
        end = _next_item(text, at)
        line, at = line + text.count("\n", at, end), end
        if text[at : at + 1] == ("]" if in_list else "["):
            at, in_list = at + 1, not in_list
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if _wants_more(error) and (more := file.read(max(_BLOCK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at < len(text):
                line += text.count("\n", at, getattr(error, "pos", at))
                yield Record(f"line {line}", {}, f"not valid JSON ({_why(error)})")
            elif in_list:
                yield Record(f"line {line}", {}, "the file is cut off: its list has no closing ]")
            return
        if not in_list and (items := _wrapped(value, columns)):
            yield from (_record(f"item {number}", item) for number, item in enumerate(items, 1))
        else:
            yield _record(f"line {line}", value)
        line, at = line + text.count("\n", at, end), end


def _wants_more(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.pos >= len(error.doc) - _LONGEST_WORD or error.msg.startswith("Unterminated string")
    )


def _why(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" starting at")
    return "too deep, or a number too long"


def _wrapped(value: Any, columns: Columns) -> list[Any]:
    """The rows of a document such as {"version": 1, "data": [...]}, or of one by columns."""
    if not isinstance(value, dict) or not value:
        return []
    parts = list(value.values())
    if all(isinstance(part, dict) and all(map(str.isdigit, part)) for part in parts):  # pandas
        return [{name: part.get(key) for name, part in value.items()} for key in parts[0]]
    lists = [part for part in parts if isinstance(part, list) and part]
    tables = [part for part in lists if isinstance(part[0], dict)]
    if len(lists) == len(parts) and not tables:
        return [dict(zip(value, row, strict=True)) for row in zip_longest(*lists)]
    return tables[0] if len(tables) == 1 and not parts_found(value, columns) else []


def _record(place: str, value: Any) -> Record:
    if isinstance(value, dict):
        return Record(place, value)
    return Record(place, {}, "not a JSON object")
