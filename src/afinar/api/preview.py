"""What training would see of its rows, found with no weights."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from afinar.api.require_torch import require_torch
from afinar.api.train_data import (
    Encoded,
    Read,
    TrainDataOptions,
    objective_and_columns,
    with_vocabulary,
)
from afinar.checkpoint import Checkpoint
from afinar.data.mixture import digests
from afinar.data.rows import joined, read_rows
from afinar.data.store import Example, Examples
from afinar.errors import InputError

if TYPE_CHECKING:
    from afinar.data.chat import Chat

_SHOWN = 3
_MANY_ROWS = 200
_CONTEXT = 4
_VERDICTS = {1: "good", -1: "bad"}


@dataclass(frozen=True)
class Span:
    text: str
    trained: bool
    spelt: list[tuple[int, int]] = field(default_factory=list)
    """The start and stop of each place in the text that only spells a special token."""


@dataclass(frozen=True)
class ShownExample:
    spans: list[Span]
    tokens: int
    label: str | None
    row: int = 1
    """From 1. A row may have several sequences."""


@dataclass(frozen=True)
class Preview:
    data: str
    kind: str
    """chat, text or classify; or mixed, if the sources differ."""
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
    duplicates: int = 0
    """Rows whose tokens are those of an earlier row."""
    also_in_validation: int = 0
    """Rows to train on whose tokens are those of a held-out row."""


def preview(
    read: Read, data: Encoded, chat: "Chat", max_length: int, labels: Sequence[str] | None
) -> Preview:
    """The counts are of each row once, before any is held out."""
    rows, groups, names = joined(read.training), data.given.groups, labels or ()
    examples, each = groups.examples, digests(groups)
    counts = np.bincount(examples.labels, minlength=len(names)).tolist() if names else []
    leaks = np.isin(digests(data.kept.groups), digests(data.held_out)).sum() if data.held_out else 0
    # The first rows, and the first of each later source.
    starts = np.unique(data.given.sources, return_index=True)[1].tolist()
    shown = sorted({*starts, *range(min(_SHOWN, len(groups)))})
    return Preview(
        data=rows.name,
        kind=rows.kind if len({each.kind for each in read.training}) == 1 else "mixed",
        columns=[name for name, used in rows.columns.items() if used],
        unused_columns=[name for name, used in rows.columns.items() if not used],
        examples=len(groups),
        rows_cut=data.cut,
        rows_dropped=data.dropped,
        tokens=int(examples.lengths.sum()),
        trained_tokens=int(examples.targets.sum()),
        median_length=int(np.median(examples.lengths)),
        longest=int(examples.lengths.max()),
        max_length=max_length,
        labels=dict(zip(names, counts, strict=True)),
        first=_shown_rows(zip(shown, groups.select(shown), strict=True), chat, names),
        duplicates=len(each) - len(np.unique(each)),
        also_in_validation=int(leaks),
    )


def first_rows(
    options: TrainDataOptions, model: Checkpoint, adapter: Checkpoint | None
) -> list[ShownExample]:
    """What a preview begins with, from only the start of a source that has many rows; else none."""
    columns = objective_and_columns(options, model, adapter)[1]
    rows = read_rows(options.data[0], columns, first=_MANY_ROWS)
    if len(rows) < _MANY_ROWS or rows.are_documents:
        return []
    with require_torch():
        from afinar.data.examples import encode_rows, length_limit
        from afinar.nn.loading import load_config

        chat = with_vocabulary(options, model, adapter, converses=False)[1]
        limit = length_limit(load_config(model), options.max_length)
        try:
            groups = encode_rows(rows, chat, limit, limit=_SHOWN).groups
        except InputError:  # all of them may be too long. Any other cause will come again
            return []
        return _shown_rows(enumerate(groups), chat, rows.labels) if len(groups) == _SHOWN else []


def _shown_rows(
    rows: Iterable[tuple[int, Examples]], chat: "Chat", names: Sequence[str]
) -> list[ShownExample]:
    return [
        ShownExample(
            _spans(example, chat),
            len(example.tokens),
            _VERDICTS.get(example.verdict) if example.label is None else names[example.label],
            index + 1,
        )
        for index, group in rows
        for example in group[:_SHOWN]
    ]


def _spans(example: Example, chat: "Chat") -> list[Span]:
    controls = [token for token in chat.prompter.control_tokens if token.strip()]
    spelling = re.compile("|".join(map(re.escape, controls)) or "(?!)")
    spans = []
    for is_trained, pieces in itertools.groupby(_pieces(example, chat, controls), lambda p: p[0]):
        whole, spelt = "", []
        for _, is_control, text in pieces:
            found = () if is_control else spelling.finditer(text)
            spelt += [(len(whole) + each.start(), len(whole) + each.end()) for each in found]
            whole += text
        spans.append(Span(whole, is_trained, spelt))
    return spans


def _pieces(
    example: Example, chat: "Chat", controls: list[str]
) -> Iterator[tuple[bool, bool, str]]:
    """Runs of tokens: whether they are trained, whether they are control tokens, and their text."""
    tokens, stop = example.tokens.tolist(), 0
    is_control = np.isin(example.tokens, chat.tokenizer.convert_tokens_to_ids(controls))
    trained = example.supervised & (example.label is None)
    for kind, run in itertools.groupby(zip(trained.tolist(), is_control.tolist(), strict=True)):
        start, stop = stop, stop + len(list(run))
        # Decoded alone, a token can lose its space.
        before, whole = (
            chat.tokenizer.decode(
                tokens[max(start - _CONTEXT, 0) : end], clean_up_tokenization_spaces=False
            )
            for end in (start, stop)
        )
        yield *kind, whole[len(before) :]
