"""Rows as tokens, fitted to a length limit."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from afinar import progress
from afinar.checkpoint import Array
from afinar.data.chat import Chat
from afinar.data.labels import class_of
from afinar.data.rows import Row, Rows
from afinar.data.store import UNLABELLED, Example, Examples, Groups
from afinar.errors import InputError

__all__ = ["Dataset", "Example", "Examples", "encode_rows", "length_limit", "text_windows"]

_DEFAULT_MAX_LENGTH = 2048
_BATCH_CHARACTERS = 1 << 18
_WORD = "a"


@dataclass(frozen=True)
class Dataset:
    groups: Groups
    """One for each row, or for each window of a text."""
    cut: int
    """Rows that lost the end of an answer, or of a text to classify, to the length limit."""
    dropped: int
    """Rows that lost all of their answer, and are not among the examples."""

    @property
    def examples(self) -> Examples:
        return self.groups.examples

    def warnings(self, name: object, max_length: int) -> list[str]:
        end = "answer" if self.examples[0].label is None else "text"
        losses = {f"lose the end of their {end}": self.cut, "were dropped": self.dropped}
        return [
            f"{name}: {count} rows are longer than {max_length} tokens and {fate}."
            for fate, count in losses.items()
            if count
        ]


def length_limit(config: Any, asked: int | None) -> int:
    context = getattr(config, "max_position_embeddings", None)
    if context and "roberta" in config.model_type:
        context -= config.pad_token_id + 1  # its positions start after the pad token's
    if asked and context and asked > context:
        raise InputError(f"A length of {asked} tokens is beyond the model's context of {context}.")
    return asked or min(context or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)


def encode_rows(
    rows: Rows,
    chat: Chat,
    max_length: int,
    labels: Sequence[str] | None = None,
    limit: int | None = None,
) -> Dataset:
    """The first `limit` groups. `labels` names the classes, if they are not just the rows'."""
    lost: Counter[str] = Counter()
    if max_length < (least := max(2, chat.tokenizer.num_special_tokens_to_add() + 1)):
        raise InputError(f"--max-length must be at least {least} for this model.")
    made: Iterator[Sequence[Example]]
    if rows.kind == "chat":
        made = _conversations(rows, chat, max_length, lost)
    elif rows.kind == "text":
        made = zip(_texts(rows, chat, max_length))
    else:
        names = rows.labels if labels is None else labels
        made = zip(_classified(rows, chat, max_length, names, lost))
    checked = (list(_embedded(group, rows, chat)) for group in made)
    groups = Groups.of(itertools.islice(checked, limit))
    if not groups:
        raise InputError(
            f"No row of {rows.path} has any answer within its first {max_length} tokens. "
            "Raise --max-length."
        )
    return Dataset(groups, lost["cut"], lost["dropped"])


def text_windows(
    rows: Rows, chat: Chat, length: int, scored_from: int = 1, limit: int | None = None
) -> Examples:
    """The first `limit` windows of `length` tokens, cut as llama-perplexity cuts them.

    They follow each other with no overlap, and the remainder is left out. Where the tokenizer adds
    a BOS, it replaces each window's first token. Special tokens that the text spells are only
    text. Several texts are joined by a blank line.
    """
    start = chat.start_tokens
    supervised = np.arange(length) >= scored_from

    def windows() -> Iterator[Example]:
        tokens = np.array(start, np.int32)
        between = chat.tokenizer.encode("\n\n", add_special_tokens=False)
        for row, more in _tokenized(rows, chat, split_special_tokens=True):
            tokens = np.concatenate([tokens, more])
            while len(tokens) >= length:
                yield Example(_joined(start, tokens[len(start) : length]), supervised)
                tokens = tokens[length:]
            if not row.continued:
                tokens = _joined(tokens, between)

    examples = Examples.of(itertools.islice(_embedded(windows(), rows, chat), limit))
    if not examples:
        raise InputError(
            f"{rows.path} is shorter than one window of {length} tokens. Give more text, or lower "
            "--max-length."
        )
    return examples


def _embedded(examples: Iterable[Example], rows: Rows, chat: Chat) -> Iterator[Example]:
    """A tokenizer may have more tokens than its model, as long as none of those occurs."""
    for example in examples:
        if chat.vocabulary and (last := int(example.tokens.max(initial=0))) >= chat.vocabulary:
            raise InputError(
                f"{rows.path} needs the token {chat.tokenizer.decode(last)!r}, number {last}, and "
                f"the model has only {chat.vocabulary}. Use the model's own tokenizer and chat "
                "template, or resize its embedding."
            )
        yield example


def _conversations(
    rows: Rows, chat: Chat, limit: int, lost: Counter[str]
) -> Iterator[list[Example]]:
    """A sequence for each of a row's alternatives. A row is dropped if any loses all its answer."""
    for batch in _batches(rows):
        each = [[replace(row, messages=m) for m in row.alternatives] or [row] for row in batch]
        encoded = chat.encode(list(itertools.chain.from_iterable(each)))
        for alternatives in each:
            fitted = [_fitted(*next(encoded), limit) for _ in alternatives]
            if len(group := [example for example in fitted if example]) == len(fitted):
                lost["cut"] += any(example.cut for example in group)
                yield group
            else:
                lost["dropped"] += 1


def _fitted(tokens: Array, supervised: Array, limit: int) -> Example | None:
    if not (kept := np.flatnonzero(supervised[:limit])).size:
        return None
    end = kept[-1] + 1
    return Example(tokens[:end], supervised[:end], cut=bool(supervised[limit:].any()))


def _texts(rows: Rows, chat: Chat, limit: int) -> Iterator[Example]:
    """Windows in which each token of a text, and its end token, is a target once.

    Each opens with the BOS or, for a model that has none, with the last token of the one before.
    """
    start = chat.start_tokens
    tokens = np.array(start, np.int32)
    for row, more in _tokenized(rows, chat):
        tokens = np.concatenate([tokens, more])
        if not row.continued and not (len(more) and more[-1] == chat.stop_tokens[0]):
            tokens = _joined(tokens, [chat.stop_tokens[0]])
        while len(tokens) > (limit if row.continued else max(len(start), 1)):
            window = tokens[:limit]
            yield Example(window, np.arange(len(window)) >= max(len(start), 1))
            tokens = _joined(start or window[-1:], tokens[limit:])
        if not row.continued:
            tokens = np.array(start, np.int32)


def _classified(
    rows: Rows, chat: Chat, limit: int, labels: Sequence[str], lost: Counter[str]
) -> Iterator[Example]:
    index_of = cache(partial(class_of, names=labels))
    for batch in _batches(rows):
        # One token over the limit tells a text that was cut from one that just fits.
        found = chat.tokenizer([row.text for row in batch], truncation=True, max_length=limit + 1)
        for row, tokens in zip(batch, found["input_ids"], strict=True):
            if len(tokens) > limit:
                lost["cut"] += 1
                tokens = chat.tokenizer.encode(row.text, truncation=True, max_length=limit)
            try:
                label = index_of(row.label) if labels and row.label is not None else UNLABELLED
            except InputError as error:
                raise InputError(f"{row.place}: {error}") from None
            yield Example(np.array(tokens), np.arange(len(tokens)) == len(tokens) - 1, label)


def _tokenized(rows: Rows, chat: Chat, **settings: bool) -> Iterator[tuple[Row, Array]]:
    """Each text's tokens, with no special ones added.

    Some tokenizers put a space before a text. So a piece that goes on from an earlier one is
    tokenized after a word, whose tokens are then dropped.
    """
    skipped = len(chat.tokenizer.encode(_WORD, add_special_tokens=False))
    continuing = False
    for batch in _batches(rows):
        follows = [continuing, *(row.continued for row in batch[:-1])]
        leads = [after and row.text[0] == " " for after, row in zip(follows, batch, strict=True)]
        texts = [_WORD * lead + row.text for lead, row in zip(leads, batch, strict=True)]
        found = chat.tokenizer(texts, add_special_tokens=False, **settings)["input_ids"]
        for row, lead, tokens in zip(batch, leads, found, strict=True):
            yield row, np.array(tokens[skipped * lead :], np.int32)
        continuing = batch[-1].continued


def _batches(rows: Rows) -> Iterator[list[Row]]:
    """Enough rows at a time to occupy the tokenizer's threads."""
    batch, size = [], 0
    with progress.task("Tokenizing", len(rows), "rows") as task:
        for row in rows:
            batch.append(row)
            size += len(row.text) + sum(len(message["content"]) for message in row.messages)
            if size >= _BATCH_CHARACTERS:
                yield batch
                task.advance(len(batch))
                batch, size = [], 0
        if batch:
            yield batch


def _joined(*parts: Sequence[int] | Array) -> Array:
    return np.concatenate([np.asarray(part, np.int32) for part in parts])
