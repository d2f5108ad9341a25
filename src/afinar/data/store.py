"""Examples in a temporary file, so that a dataset may be larger than memory."""

import hashlib
import itertools
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import overload

import numpy as np

from afinar.checkpoint import Array
from afinar.storage.disk_space import keeping

UNLABELLED = -1
"""The label of a row that is to be classified, and whose class is not known."""

_NO_CLASS = -2
_ENTRY = np.dtype(
    [
        ("offset", "i8"),
        *((name, "i4") for name in ("length", "targets", "label", "second")),
        ("cut", "?"),
        ("verdict", "i1"),
        ("key", "i8"),
    ]
)


@dataclass(frozen=True)
class Example:
    tokens: Array
    supervised: Array
    """A flag for each token. The last is true: later tokens could teach nothing."""
    label: int | None = None
    """The class of a row to classify, which stands in for its one supervised token."""
    cut: bool = False
    """Whether the length limit took the end of its answers."""
    second: int = 0
    """Where the second text of a pair starts, if the model gives each a token type."""
    verdict: int = 0
    """1 if its answer is a good or a chosen one, and −1 if a bad or a rejected one."""
    key: int = 0
    """For a prompt that is yet to be answered, and has no supervised token: its row's `key`."""

    @property
    def targets(self) -> int:
        """How many terms it adds to the loss."""
        return int(np.count_nonzero(self.supervised))


class _Tokens:
    """An unnamed file of int32 tokens, in which a supervised one is stored inverted."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115  (closed with the last view of it)
        self.lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def write(self, examples: Iterable[Example]) -> Iterator[tuple[int, ...]]:
        offset = 0
        for example in examples:
            stored = np.where(example.supervised, ~example.tokens, example.tokens).astype(np.int32)
            with keeping("the tokens"):
                self.file.write(stored.tobytes())
                self.file.flush()
            label = _NO_CLASS if example.label is None else example.label
            rest = example.second, example.cut, example.verdict, example.key
            yield offset, len(stored), example.targets, label, *rest
            offset += stored.nbytes

    def read(self, offset: int, length: int) -> bytes:
        with self.lock:
            self.file.seek(offset)
            return self.file.read(4 * length)


@dataclass(frozen=True, eq=False)
class Examples(Sequence[Example]):
    """Only an index of 34 bytes an example stays in memory."""

    _tokens: _Tokens
    _entries: Array

    @staticmethod
    def of(examples: Iterable[Example]) -> "Examples":
        tokens = _Tokens()
        return Examples(tokens, np.fromiter(tokens.write(examples), _ENTRY))

    @property
    def lengths(self) -> Array:
        return self._entries["length"].astype(np.int64)

    @property
    def targets(self) -> Array:
        return self._entries["targets"].astype(np.int64)

    @property
    def labels(self) -> Array:
        return self._entries["label"].astype(np.int64)

    @property
    def verdicts(self) -> Array:
        return self._entries["verdict"].astype(np.int64)

    @property
    def fingerprint(self) -> str:
        """A digest of all that training sees: tokens, masks and labels, in order."""
        digest = hashlib.sha256()
        for entry in self._entries:
            offset, length, _, label, *_, verdict, key = entry.item()
            digest.update(b"%d %d " % (verdict, key) if verdict or key else b"")
            digest.update(b"%d %d " % (length, label) + self._tokens.read(offset, length))
        return digest.hexdigest()

    def select(self, indices: Sequence[int] | Array) -> "Examples":
        return replace(self, _entries=self._entries[np.asarray(indices, np.int64)])

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Examples": ...
    def __getitem__(self, index: int | slice) -> "Example | Examples":
        if isinstance(index, slice):
            return replace(self, _entries=self._entries[index])
        offset, length, _, label, second, cut, verdict, key = self._entries[index].item()
        stored = np.frombuffer(self._tokens.read(offset, length), np.int32)
        label = None if label == _NO_CLASS else label
        return Example(np.maximum(stored, ~stored), stored < 0, label, cut, second, verdict, key)


@dataclass(frozen=True, eq=False)
class Groups:
    """Examples in groups that are never split apart, such as the two answers of a pair."""

    examples: Examples
    sizes: Array
    """How many consecutive examples each group has."""

    @staticmethod
    def of(groups: Iterable[Sequence[Example]]) -> "Groups":
        sizes = []

        def examples() -> Iterator[Example]:
            for group in groups:
                sizes.append(len(group))
                yield from group

        return Groups(Examples.of(examples()), np.array(sizes, np.int32))

    @staticmethod
    def singly(examples: Examples) -> "Groups":
        return Groups(examples, np.ones(len(examples), np.int32))

    @staticmethod
    def joined(parts: Sequence["Groups"]) -> "Groups":
        return parts[0] if len(parts) == 1 else Groups.of(itertools.chain.from_iterable(parts))

    @property
    def lengths(self) -> Array:
        """The tokens in each group."""
        return self.totals(self.examples.lengths)

    def totals(self, by_example: Array) -> Array:
        return np.add.reduceat(by_example, self._starts)

    @cached_property
    def _starts(self) -> Array:
        return np.asarray(np.cumsum(self.sizes) - self.sizes)

    def select(self, indices: Sequence[int] | Array) -> "Groups":
        indices = np.asarray(indices, np.int64)
        sizes = self.sizes[indices]
        moves = np.repeat(self._starts[indices] - (np.cumsum(sizes) - sizes), sizes)
        return Groups(self.examples.select(np.arange(len(moves)) + moves), sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Examples]:
        for start, size in zip(self._starts, self.sizes, strict=True):
            yield self.examples[start : start + size]
