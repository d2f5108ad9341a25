"""The values in a GGUF header, as bytes and back.

Written by hand because the gguf package takes seconds to open a file with a real vocabulary.
"""

import struct
from typing import Any, NoReturn

import numpy as np

from afinar.architectures.metadata import LazyStrings
from afinar.checkpoint import Array, DType
from afinar.errors import InputError
from afinar.formats.disk import InputFile

_STRING, _ARRAY = 8, 9
_NUMBERS: dict[int, DType] = {
    code: np.dtype(name)
    for code, name in zip(
        (0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12),
        ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", "u8", "i8", "f8"),
        strict=True,
    )
}
_NUMBER_CODES = {dtype: code for code, dtype in _NUMBERS.items()}
_LENGTH = struct.Struct("<Q")
_CHUNK = 1 << 20
_LARGEST_HEADER = 1 << 28  # ten times the largest in use: a damaged length must not fill memory


class HeaderReader:
    """Reads a header front to back, loading more of the file as it goes."""

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.position = 0
        self._data = bytearray()

    def corrupt(self, problem: str) -> NoReturn:
        raise InputError(f"{self.file.path} is corrupt: {problem}. Download or copy it again.")

    def expect(self, count: int) -> None:
        """Refuse a header that claims to go on for `count` more bytes than it can."""
        if self.position + count > min(self.file.size, _LARGEST_HEADER):
            raise InputError(
                f"{self.file.path} is truncated or corrupt inside its header. "
                "Download or copy it again."
            )

    def _load(self, count: int) -> None:
        self.expect(count)
        if (lacking := self.position + count - len(self._data)) > 0:
            self._data += self.file.read(len(self._data), lacking + _CHUNK)

    def take(self, count: int) -> bytes:
        self._load(count)
        self.position += count
        return bytes(self._data[self.position - count : self.position])

    def integer(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self) -> Any:
        code = self.integer(4)
        if code == _STRING:
            return self.string()
        if code != _ARRAY:
            return self._numbers(code, 1)[0]
        code, count = self.integer(4), self.integer(8)
        return self._strings(count) if code == _STRING else self._numbers(code, count)

    def _numbers(self, code: int, count: int) -> Array:
        if code not in _NUMBERS:
            self.corrupt(f"its header has a value of type {code}")
        return np.frombuffer(self.take(count * _NUMBERS[code].itemsize), _NUMBERS[code])

    def _strings(self, count: int) -> LazyStrings:
        """Only follows the lengths, to find where the array ends."""
        self.expect(_LENGTH.size * count)
        start, remaining = self.position, iter(range(count))
        end, data, length_at = start, self._data, _LENGTH.unpack_from
        while True:
            try:
                for _ in remaining:
                    end += length_at(data, end)[0] + 8
                break
            except (struct.error, OverflowError):  # this length lies beyond what is loaded
                self._load(end + 8 - start)
                end += length_at(data, end)[0] + 8
        return LazyStrings(count, self.take(end - start))


def string_bytes(text: str) -> bytes:
    encoded = text.encode(errors="replace")
    return _LENGTH.pack(len(encoded)) + encoded


def value_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + string_bytes(value)
    if isinstance(value, LazyStrings | list):
        packed = b"".join(map(string_bytes, value)) if isinstance(value, list) else value.packed
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + packed
    code, data = _NUMBER_CODES[value.dtype], bytes(value.tobytes())
    if value.shape:
        return struct.pack("<IIQ", _ARRAY, code, len(value)) + data
    return struct.pack("<I", code) + data
