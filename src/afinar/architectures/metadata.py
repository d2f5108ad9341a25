"""GGUF's key-value metadata, as Python values."""

import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

from afinar.errors import InputError

Metadata = dict[str, Any]
"""A value is a str, strings (a list or LazyStrings), or a NumPy scalar or vector as stored."""


class LazyStrings(Sequence[str]):
    """An array of strings that is decoded when first read. A vocabulary seldom is."""

    def __init__(self, length: int, packed: bytes) -> None:
        self._length = length
        self.packed = packed
        """As in the file: each string's UTF-8, after its length in 8 bytes."""

    @cached_property
    def _items(self) -> list[str]:
        items, end, packed, length_at = [], 0, self.packed, struct.Struct("<Q").unpack_from
        for _ in range(self._length):
            start, end = end + 8, end + 8 + length_at(packed, end)[0]
            items.append(packed[start:end].decode(errors="replace"))
        return items

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        return self._items[index]

    def tolist(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        return f"<{self._length:,} strings>"


def plain(value: Any) -> Any:
    """The value as JSON would hold it. A float32 gives its shortest decimal, such as 1e-05."""
    if isinstance(value, np.float32):
        return float(str(value))
    if isinstance(value, str) or not isinstance(value, np.ndarray | Sequence):
        return value.item() if isinstance(value, np.generic) else value
    return [plain(item) for item in value]


def scalar(metadata: Metadata, key: str, kind: type, default: Any = None) -> Any:
    """A value that must be one `kind` (str, bool, int or float) if the file has it at all."""
    if key not in metadata:
        return default
    if isinstance(metadata[key], str | np.generic):
        value = plain(metadata[key])
        if kind is float and type(value) in (int, float) and np.isfinite(value):
            return float(value)
        if kind is not float and type(value) is kind:
            return value
    raise InputError(f"{key} should be one {kind.__name__}, and is {metadata[key]!r:.60}.")
