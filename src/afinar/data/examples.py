"""Rows as tokens, fitted to a length limit."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from afinar import progress
from afinar.checkpoint import Array
from afinar.data.chat import Chat, Sequences
from afinar.data.labels import class_of
from afinar.data.rows import Row, Rows
from afinar.data.store import UNLABELLED, Example, Examples, Groups
from afinar.errors import InputError
from afinar.wording import counted

__all__ = ["Dataset", "Example", "Examples", "encode_rows", "length_limit", "text_windows"]

_DEFAULT_MAX_LENGTH = 2048
_BATCH_CHARACTERS = 1 << 18
_ROWS_A_REPORT = 64
_WORD = "a"
_NO_TEMPLATE = (
    "the model has no chat template, so the turns of a conversation are run together. "
    "Give it one with --chat-template."
)


@dataclass(frozen=True)
class Dataset:
    groups: Groups
    """One for each row, or for each window of a text."""
    cut: int
    """Rows that lost the end of an answer, or of a text to classify, to the length limit."""
    dropped: int
    """Rows that lost all of their answer, and are not among the examples."""
    notes: Sequence[str] = ()
    """What else a user should know of how the rows were written."""

    @property
    def examples(self) -> Examples:
        return self.groups.examples

    def warnings(self, name: object, max_length: int) -> list[str]:
        end = "answer" if self.examples[0].label is None else "text"
        cut = f"loses the end of its {end}" if self.cut == 1 else f"lose the end of their {end}"
        losses = {
            cut: self.cut,
            "was dropped" if self.dropped == 1 else "were dropped": self.dropped,
        }
        too_long = [
            f"{name}: {counted(count, 'row is', 'rows are')} longer than {max_length} tokens "
            f"and {fate}."
            for fate, count in losses.items()
            if count
        ]
        return [*self.notes, *too_long]


@dataclass
class _Tally:
    cut: int = 0
    dropped: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    first_places: dict[str, str] = field(default_factory=dict)

    def note(self, place: str, note: str) -> None:
        self.notes[note] += 1
        self.first_places.setdefault(note, place)

    def sentences(self) -> list[str]:
        return [
            f"{self.first_places[note]}{f' and {count - 1:,} more' if count > 1 else ''}: {note}"
            for note, count in self.notes.items()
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
    tally = _Tally()
    added = chat.tokenizer.num_special_tokens_to_add(pair="pair" in rows.parts)
    if max_length < (least := max(2, added + 1)):
        raise InputError(f"--max-length must be at least {least} for this model.")
    made: Iterator[Sequence[Example]]
    if rows.are_prompts:
        made = zip(_prompts(rows, chat, max_length, tally))
    elif rows.kind == "chat":
        made = _conversations(rows, chat, max_length, tally)
    elif rows.kind == "text":
        made = zip(_texts(rows, chat, max_length))
    else:
        names = rows.labels if labels is None else labels
        made = zip(_classified(rows, chat, max_length, names, tally))
    checked = (list(_embedded(group, rows, chat)) for group in made)
    groups = Groups.of(itertools.islice(checked, limit))
    if not groups:
        raise InputError(
            f"No row of {rows.name} has any answer within its first {max_length} tokens. "
            "Raise --max-length."
        )
    return Dataset(groups, tally.cut, tally.dropped, tally.sentences())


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
            f"{rows.name} is shorter than one window of {length} tokens. Give more text, or lower "
            "--max-length."
        )
    return examples


def _embedded(examples: Iterable[Example], rows: Rows, chat: Chat) -> Iterator[Example]:
    """A tokenizer may have more tokens than its model, as long as none of those occurs."""
    for example in examples:
        if chat.vocabulary and (last := int(example.tokens.max(initial=0))) >= chat.vocabulary:
            raise InputError(
                f"{rows.name} needs the token {chat.tokenizer.decode(last)!r}, number {last}, and "
                f"the model has only {chat.vocabulary}. Use the model's own tokenizer and chat "
                "template, or resize its embedding."
            )
        yield example


def _conversations(rows: Rows, chat: Chat, limit: int, tally: _Tally) -> Iterator[list[Example]]:
    """The sequences of each row. One with alternatives has exactly one for each, or is dropped."""
    is_dialogue = "messages" in rows.parts
    for row in _counted(rows):
        notes: set[str] = set()
        if not chat.tokenizer.chat_template and (is_dialogue or len(row.messages) > 2):
            notes.add(_NO_TEMPLATE)
        try:
            fitted = [_within(limit, each) for each in chat.encode(row, notes.add)]
        except InputError as error:
            raise InputError(f"{row.place}: {error}.") from None
        if row.alternatives and max(map(len, fitted)) > 1:
            raise InputError(
                f"{row.place}: an alternative has several answers, and the chat template rewrites "
                "the earlier ones, so they make no one sequence. Move those into the prompt."
            )
        for note in sorted(notes):
            tally.note(row.place, note)
        if all(fitted):
            group = list(itertools.chain.from_iterable(fitted))
            for index, is_good in enumerate(row.verdicts):
                group[index] = replace(group[index], verdict=1 if is_good else -1)
            tally.cut += any(example.cut for example in group)
            yield group
        else:
            tally.dropped += 1


def _prompts(rows: Rows, chat: Chat, limit: int, tally: _Tally) -> Iterator[Example]:
    for row in _counted(rows):
        try:
            tokens = np.array(chat.question(row), np.int32)
        except InputError as error:
            raise InputError(f"{row.place}: {error}.") from None
        if len(tokens) < limit:
            yield Example(tokens, np.zeros(len(tokens), np.bool_), key=row.key)
        else:
            tally.dropped += 1


def _within(limit: int, sequences: Sequences) -> list[Example]:
    """Prompts grow, so the first that fills the limit is the last to be made."""
    kept: list[Example] = []
    for tokens, supervised in sequences:
        if not (example := fitted_to(tokens, supervised, limit)):
            return [*kept[:-1], *(replace(last, cut=True) for last in kept[-1:])]
        kept.append(example)
    return kept


def fitted_to(tokens: Array, supervised: Array, limit: int) -> Example | None:
    """None if no supervised token is within the limit."""
    if not (kept := np.flatnonzero(supervised[:limit])).size:
        return None
    end = kept[-1] + 1
    return Example(tokens[:end], supervised[:end], cut=bool(supervised[limit:].any()))


def _texts(rows: Rows, chat: Chat, limit: int) -> Iterator[Example]:
    """Windows in which each token of a text, and its end token, is a target once.

    Each opens with the BOS or, for a model that has none, with the last token of the one before.
    """
    start = chat.start_tokens
    tokens, is_new = np.array(start, np.int32), True
    for row, more in _tokenized(rows, chat):
        if is_new and more[: len(start)].tolist() == start:  # a text may spell its BOS
            more = more[len(start) :]
        tokens, is_new = np.concatenate([tokens, more]), not row.continued
        if not row.continued and not (len(more) and more[-1] == chat.stop_tokens[0]):
            tokens = _joined(tokens, [chat.stop_tokens[0]])
        while len(tokens) > (limit if row.continued else max(len(start), 1)):
            window = tokens[:limit]
            yield Example(window, np.arange(len(window)) >= max(len(start), 1))
            tokens = _joined(start or window[-1:], tokens[limit:])
        if not row.continued:
            tokens = np.array(start, np.int32)


def _classified(
    rows: Rows, chat: Chat, limit: int, labels: Sequence[str], tally: _Tally
) -> Iterator[Example]:
    index_of = cache(partial(class_of, names=labels))
    for batch in _batches(rows):
        # One token over the limit tells a text that was cut from one that just fits.
        texts = [row.text if row.pair is None else (row.text, row.pair) for row in batch]
        found = chat.tokenizer(texts, truncation=True, max_length=limit + 1)
        for index, row in enumerate(batch):
            own = {key: found[key][index] for key in found}
            if len(own["input_ids"]) > limit:
                tally.cut += 1
                own = chat.tokenizer(row.text, row.pair, truncation=True, max_length=limit)
            tokens, types = own["input_ids"], own.get("token_type_ids", ())
            second = types.index(1) if row.pair is not None and 1 in types else 0
            try:
                label = index_of(row.label) if labels and row.label is not None else UNLABELLED
            except InputError as error:
                raise InputError(f"{row.place}: {error}") from None
            is_last = np.arange(len(tokens)) == len(tokens) - 1
            yield Example(np.array(tokens), is_last, label, second=second)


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
    """Enough texts at a time to occupy the tokenizer's threads."""
    batch, size = [], 0
    for row in _counted(rows):
        batch.append(row)
        size += len(row.text) + len(row.pair or "")
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _counted(rows: Rows) -> Iterator[Row]:
    with progress.task("Tokenizing", len(rows), "rows") as task:
        for count, row in enumerate(rows, 1):
            yield row
            if count % _ROWS_A_REPORT == 0:
                task.advance(_ROWS_A_REPORT)


def _joined(*parts: Sequence[int] | Array) -> Array:
    return np.concatenate([np.asarray(part, np.int32) for part in parts])
