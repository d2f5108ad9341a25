"""What training would see of a data file, found with no weights."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from afinar.data.rows import Rows
from afinar.data.store import Example

if TYPE_CHECKING:
    from afinar.data.chat import Chat
    from afinar.data.examples import Dataset

_SHOWN = 3


@dataclass(frozen=True)
class Span:
    text: str
    trained: bool


@dataclass(frozen=True)
class ShownExample:
    spans: list[Span]
    tokens: int
    label: str | None


@dataclass(frozen=True)
class Preview:
    data: str
    kind: str
    """chat, text or classify."""
    columns: list[str]
    """Those that are read."""
    unused_columns: list[str]
    examples: int
    """The rows that are kept, or the windows of a text."""
    rows_cut: int
    rows_dropped: int
    tokens: int
    trained_tokens: int
    """For a classifier, one label for each row."""
    median_length: int
    longest: int
    max_length: int
    labels: dict[str, int]
    """How many rows each class has, in the order of the classifier's outputs."""
    first: list[ShownExample]


def preview(
    rows: Rows, chat: "Chat", data: "Dataset", max_length: int, labels: Sequence[str] | None = None
) -> Preview:
    """The arguments are those of `encode_rows`, and its result."""
    examples, names = data.examples, labels or rows.labels
    counts = np.bincount(examples.labels, minlength=len(names)).tolist() if names else []
    return Preview(
        data=str(rows.path),
        kind=rows.kind,
        columns=[name for name, used in rows.columns.items() if used],
        unused_columns=[name for name, used in rows.columns.items() if not used],
        examples=len(examples),
        rows_cut=data.cut,
        rows_dropped=data.dropped,
        tokens=int(examples.lengths.sum()),
        trained_tokens=int(examples.targets.sum()),
        median_length=int(np.median(examples.lengths)),
        longest=int(examples.lengths.max()),
        max_length=max_length,
        labels=dict(zip(names, counts, strict=True)),
        first=[_shown(example, chat.tokenizer, names) for example in examples[:_SHOWN]],
    )


def _shown(example: Example, tokenizer: Any, names: Sequence[str]) -> ShownExample:
    """Spans are cut from decoded beginnings, since a token decoded alone can lose its space."""
    tokens = example.tokens.tolist()
    trained = example.supervised & (example.label is None)
    ends = [*(np.flatnonzero(np.diff(trained)) + 1), len(tokens)]
    texts = [tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False) for end in ends]
    spans = [
        Span(texts[-1][len(before) : len(after)], bool(trained[end - 1]))
        for end, (before, after) in zip(ends, itertools.pairwise(["", *texts]), strict=True)
    ]
    return ShownExample(spans, len(tokens), None if example.label is None else names[example.label])
