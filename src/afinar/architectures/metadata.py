"""GGUF's key-value metadata, as Python values."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from afinar.checkpoint import Array
from afinar.errors import InputError

Metadata = dict[str, Any]
"""A value is a str, strings (a list or LazyStrings), or a NumPy scalar or vector as stored."""


class LazyStrings(Sequence[str]):
    """Strings that stay in their file until they are read. Most of a vocabulary never is."""

    def __init__(self, bounds: Array, read: Callable[[int, int], bytes]) -> None:
        """`read` takes an offset and a size. Each string follows its length, in 8 bytes."""
        self._bounds, self._read = bounds, read

    def packed(self) -> bytes:
        return self._read(0, int(self._bounds[-1]))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[str]:
        packed = self.packed()
        try:
            for start, end in itertools.pairwise(self._bounds.tolist()):
                yield packed[start + 8 : end].decode()
        except UnicodeDecodeError as error:
            raise not_text(f"The token or other entry {error.object!r:.60}") from None

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        start, end = self._bounds[chosen : chosen + 2].tolist()
        return self._read(start + 8, end - start - 8).decode(errors="surrogateescape")

    def __repr__(self) -> str:
        return f"<{len(self):,} strings>"


def not_text(what: str) -> InputError:
    return InputError(
        f"{what} is not UTF-8, as GGUF requires, so it cannot be carried over. Convert the model "
        "from its original files."
    )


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
