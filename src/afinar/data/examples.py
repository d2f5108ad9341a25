"""Rows as tokens, cut to a length limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from afinar import progress
from afinar.checkpoint import Array
from afinar.data.chat import Chat
from afinar.data.rows import Row
from afinar.errors import InputError

_DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class Example:
    tokens: Array
    supervised: Array
    """A flag for each token. The last is true: later tokens could teach nothing."""


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    cut: int
    """Rows that lost the end of an answer to the length limit."""
    dropped: int
    """Rows that lost all of it, and are not among the examples."""

    def warnings(self, name: object, max_length: int) -> list[str]:
        losses = {"lose the end of their answer": self.cut, "were dropped": self.dropped}
        return [
            f"{name}: {count} rows are longer than {max_length} tokens and {fate}."
            for fate, count in losses.items()
            if count
        ]


def length_limit(config: Any, asked: int | None) -> int:
    context = getattr(config, "max_position_embeddings", None)
    if asked and context and asked > context:
        raise InputError(f"A length of {asked} tokens is beyond the model's context of {context}.")
    return asked or min(context or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)


def encode_rows(rows: Sequence[Row], chat: Chat, max_length: int) -> Dataset:
    examples, cut = [], 0
    with progress.task("Tokenizing", len(rows), "rows") as task:
        for row in rows:
            try:
                tokens, supervised = chat.encode(row.messages)
            except InputError as error:
                raise InputError(f"{row.place}: {error}") from None
            if (kept := np.flatnonzero(supervised[:max_length])).size:
                examples.append(Example(tokens[: kept[-1] + 1], supervised[: kept[-1] + 1]))
                cut += bool(supervised[max_length:].any())
            task.advance()
    if not examples:
        raise InputError(
            f"No row has any answer within its first {max_length} tokens ({rows[0].place}, and "
            "on). Raise --max-length."
        )
    return Dataset(examples, cut, len(rows) - len(examples))
