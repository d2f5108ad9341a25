"""Records from JSON Lines, or from JSON documents, which are read an item at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from afinar.data.decoding import TextFile
from afinar.data.records import Record

_BLOCK = 1 << 16
_BETWEEN_ITEMS = re.compile(r"[\s,\ufeff]*")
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


def read_json(source: TextFile) -> Iterator[Record]:
    with source.open() as file:
        start = file.read(_BLOCK).lstrip()
    first_line, _, rest = start.partition("\n")
    by_lines = bool(rest.strip()) and bool(re.match(r'\{\s*".*[^\s,{\[]\s*$|.*\},$', first_line))
    with source.open() as file:
        yield from _lines(file) if by_lines and start[0] == "{" else _documents(file)


def _lines(file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        # Files that were joined end to end each bring their byte order mark.
        if text := line.lstrip("\ufeff").strip().removesuffix(","):
            try:
                yield _record(f"line {number}", _DECODER.decode(text))
            except (ValueError, RecursionError) as error:
                yield Record(f"line {number}", {}, f"not a JSON object on one line ({_why(error)})")


def _documents(file: IO[str]) -> Iterator[Record]:
    """Objects, in a list or not. After an error there is no telling where the next one starts."""
    text, at, line, in_list = "", 0, 1, False
    while True:
        gap = _BETWEEN_ITEMS.match(text, at)
        assert gap is not None
        line, at = line + gap[0].count("\n"), gap.end()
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
                yield Record(
                    f"line {line}", {}, "the list has no closing ], so the file is cut off"
                )
            return
        if not in_list and (items := _wrapped(value)):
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


def _wrapped(value: Any) -> list[Any]:
    """The rows of a document such as {"version": 1, "data": [...]}, or of pandas' by columns."""
    if not isinstance(value, dict) or not value:
        return []
    columns = list(value.values())
    if all(isinstance(c, dict) and all(map(str.isdigit, c)) for c in columns):
        return [{name: column.get(key) for name, column in value.items()} for key in columns[0]]
    lists = [c for c in columns if isinstance(c, list) and c and isinstance(c[0], dict)]
    is_conversation = any({"role", "from"} & set(map(str.lower, found[0])) for found in lists)
    return lists[0] if len(lists) == 1 and not is_conversation else []


def _record(place: str, value: Any) -> Record:
    return (
        Record(place, value) if isinstance(value, dict) else Record(place, {}, "not a JSON object")
    )
