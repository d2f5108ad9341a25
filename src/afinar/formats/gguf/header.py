"""The values in a GGUF header, as bytes and back.

Written by hand because the gguf package takes seconds to open a file with a real vocabulary.
"""

import struct
from typing import Any, NoReturn

import numpy as np

from afinar import limits
from afinar.architectures.metadata import LazyStrings
from afinar.checkpoint import Array, DType
from afinar.errors import InputError
from afinar.storage.disk import InputFile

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
_CHUNK, _SMALLEST_WINDOW = 1 << 16, 1 << 8


class HeaderReader:
    """Reads a header front to back, a chunk at a time."""

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.position = self._strings_seen = 0
        self._chunk, self._chunk_start = b"", 0

    def corrupt(self, problem: str) -> NoReturn:
        raise InputError(f"{self.file.path} is corrupt: {problem}. Download or copy it again.")

    def expect(self, count: int) -> None:
        """Refuse a header that claims to go on for `count` more bytes than it can."""
        if self.position + count > self.file.size:
            raise InputError(
                f"{self.file.path} is truncated or corrupt inside its header. "
                "Download or copy it again."
            )
        limits.HEADER.check(self.position + count, self.file.path)

    def take(self, count: int) -> bytes:
        self.expect(count)
        if self.position + count > self._chunk_start + len(self._chunk):
            self._chunk = self.file.read(self.position, max(count, _CHUNK))
            self._chunk_start = self.position
        start = self.position - self._chunk_start
        self.position += count
        return self._chunk[start : start + count]

    def integer(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def string(self) -> str:
        """Bytes that are not UTF-8 are kept, and `string_bytes` writes them back."""
        return self.take(self.integer(8)).decode(errors="surrogateescape")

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
        """Finds where each string ends, and leaves them in the file."""
        file, start, window = self.file, self.position, _SMALLEST_WINDOW
        self.expect(_LENGTH.size * count)
        self._strings_seen += count
        limits.VALUES.check(self._strings_seen, file.path)
        bounds = [np.zeros(1, np.int32)]
        while count:
            self.expect(_LENGTH.size * count)
            ends = _leading_strings(file.read(self.position, window))[:count]
            self.expect(length := int(ends[-1]))
            bounds.append((self.position - start + ends).astype(np.int32))
            self.position, count = self.position + length, count - len(ends)
            window = min(_SMALLEST_WINDOW + 4 * length, _CHUNK)
        return LazyStrings(np.concatenate(bounds), lambda at, size: file.read(start + at, size))


def _leading_strings(window: bytes) -> Array:
    """Where the first few strings end, in bytes that start with one. There is at least one.

    Following half a million lengths one by one is slow. So guess that a length starts wherever a
    zero follows another byte, and keep the guesses for as long as each leads to the next.
    """
    data = np.frombuffer(window, np.uint8)
    guessed = (data[:-7] != 0) & (data[1:-6] == 0)
    guessed[0] = True
    starts = np.flatnonzero(guessed)
    length_at: Array = np.ndarray(len(guessed), "<u8", window, strides=1)
    lengths = np.minimum(length_at[starts], limits.HEADER.most).astype(np.int64)
    ends = starts + _LENGTH.size + lengths
    leads_on = np.append(ends[:-1] == starts[1:], False)
    return np.asarray(ends[: leads_on.argmin() + 1])


def string_bytes(text: str) -> bytes:
    encoded = text.encode(errors="surrogateescape")
    return _LENGTH.pack(len(encoded)) + encoded


def value_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + string_bytes(value)
    if isinstance(value, LazyStrings | list):
        packed = b"".join(map(string_bytes, value)) if isinstance(value, list) else value.packed()
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + packed
    code, data = _NUMBER_CODES[value.dtype], bytes(value.tobytes())
    if value.shape:
        return struct.pack("<IIQ", _ARRAY, code, len(value)) + data
    return struct.pack("<I", code) + data
