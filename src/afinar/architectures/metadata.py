"""GGUF's key-value metadata, as Python values."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

from afinar.errors import InputError

Metadata = dict[str, Any]
"""A value is a str, a sequence of str, or a NumPy scalar or vector of the stored type."""


class LazyStrings(Sequence[str]):
    """An array of strings that is decoded when first read. A vocabulary seldom is."""

    def __init__(self, length: int, decode: Callable[[], list[str]]) -> None:
        self._length, self._decode = length, decode

    @cached_property
    def _items(self) -> list[str]:
        return self._decode()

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
