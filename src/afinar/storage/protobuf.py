"""Protocol Buffers' wire format, read in place and rewritten around new contents.

Written by hand because the protobuf library loads a whole message, and cannot say where in the
file a field lies, which is what reading one tensor of a large ONNX model takes.
"""

import bisect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from afinar import limits
from afinar.errors import InputError
from afinar.storage.disk import InputFile, Piece, length

VARINT, DELIMITED = 0, 2

_FIXED_WIDTHS = {1: 8, 5: 4}
_WINDOW = 1 << 14
_LONGEST_VARINT = 10


class Field(NamedTuple):
    number: int
    wire_type: int
    begin: int
    """The offset of its tag."""
    start: int
    """The offset of its value."""
    end: int


class Source:
    """Bytes in the wire format. `name` is what messages call them."""

    def __init__(self, name: object, data: bytes) -> None:
        self.name, self._data = name, data

    def read(self, start: int, end: int) -> bytes:
        return self._data[start:end]

    def varint(self, start: int) -> tuple[int, int]:
        """The number at `start`, and where it ends."""
        data = self.read(start, start + _LONGEST_VARINT)
        if data and data[0] < 0x80:  # as nearly every tag and length is
            return data[0], start + 1
        value = 0
        for index, byte in enumerate(data):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, start + index + 1
        raise self._damaged()

    def fields(self, position: int, stop: int) -> Iterator[tuple[int, int, int, int, int]]:
        """Those of the message between two offsets, each laid out as a `Field`.

        Plain tuples are much faster to make, and a tokenizer has a million fields.
        """
        while position < stop:
            tag, start = self.varint(position)
            number, wire_type = divmod(tag, 8)
            if wire_type == VARINT:
                end = self.varint(start)[1]
            elif wire_type == DELIMITED:
                size, start = self.varint(start)
                end = start + size
            else:
                end = start + _FIXED_WIDTHS.get(wire_type, stop)
            if not number or end > stop:
                raise self._damaged()
            yield number, wire_type, position, start, end
            position = end

    def _damaged(self) -> InputError:
        return InputError(f"{self.name} is truncated or corrupt. Download or copy it again.")


class FileSource(Source):
    """A file read through a small window, since fields are short and lie side by side."""

    def __init__(self, file: InputFile) -> None:
        self.name, self.file = file.path, file
        self._window = (0, b"")

    def read(self, start: int, end: int) -> bytes:
        offset, data = self._window
        if start < offset or end > offset + len(data):
            offset, data = self._window = start, self.file.read(start, max(end - start, _WINDOW))
        return data[start - offset : end - offset]


def decode(message: bytes, name: object) -> list[tuple[int, Any]]:
    """A message in memory as each field's number, with an integer or bytes."""
    source = Source(name, message)
    return [
        (number, source.varint(start)[0] if wire_type == VARINT else message[start:end])
        for number, wire_type, _, start, end in source.fields(0, len(message))
    ]


@dataclass(frozen=True)
class Message:
    """A message in a file, whose fields are read only when they are asked for."""

    source: FileSource
    start: int
    end: int
    depth: int = 0

    @cached_property
    def fields(self) -> list[Field]:
        limits.NESTING.check(self.depth, self.source.name)
        fields = []
        for field in self.source.fields(self.start, self.end):
            fields.append(Field(*field))
            limits.VALUES.check(len(fields), self.source.name)
        return fields

    def having(self, number: int) -> list[Field]:
        return [field for field in self.fields if field.number == number]

    def messages(self, number: int) -> list["Message"]:
        return [self._inside(field) for field in self.having(number)]

    def _inside(self, field: Field) -> "Message":
        return Message(self.source, field.start, field.end, self.depth + 1)

    def texts(self, number: int) -> list[str]:
        spans = (self.source.read(field.start, field.end) for field in self.having(number))
        return [span.decode(errors="replace") for span in spans]

    def text(self, number: int) -> str:
        return ["", *self.texts(number)][-1]

    def integers(self, number: int) -> Iterator[int]:
        """A repeated field's numbers, packed or not, as unsigned."""
        for field in self.having(number):
            position = field.start
            while position < field.end:
                value, position = self.source.varint(position)
                yield value

    def integer(self, number: int) -> int:
        return [0, *self.integers(number)][-1]

    def pairs(self, number: int) -> dict[str, str]:
        """A repeated field of key and value messages."""
        return {entry.text(1): entry.text(2) for entry in self.messages(number)}

    def rewritten(
        self, changes: Mapping[int, list[Piece]], without: Iterable[Field] = ()
    ) -> list[Piece]:
        """The message's bytes, with new contents for the inner messages that start at the offsets
        in `changes`. The lengths of those that enclose them follow."""
        return self._rewritten(changes, sorted(changes), set(without))

    def _rewritten(
        self, changes: Mapping[int, list[Piece]], offsets: list[int], without: set[Field]
    ) -> list[Piece]:
        pieces: list[Piece] = []
        copied = self.start
        for field in self.fields:
            changed = bisect.bisect_left(offsets, field.start) < bisect.bisect_left(
                offsets, field.end
            )
            if not changed and field not in without:
                continue
            pieces.append(self.source.file.span(copied, field.begin))
            copied = field.end
            if changed:
                inner = self._inside(field)
                content = changes.get(field.start) or inner._rewritten(changes, offsets, without)
                pieces += delimited(field.number, *content)
        return [*pieces, self.source.file.span(copied, self.end)]


def delimited(number: int, *contents: Piece) -> list[Piece]:
    return [_varint(8 * number + DELIMITED) + _varint(sum(map(length, contents))), *contents]


def integer(number: int, value: int) -> bytes:
    return _varint(8 * number + VARINT) + _varint(value)


def pair(number: int, key: str, value: str) -> list[Piece]:
    return delimited(number, *delimited(1, key.encode()), *delimited(2, value.encode()))


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        value, low = divmod(value, 0x80)
        encoded.append(low | 0x80)
    return bytes([*encoded, value])
