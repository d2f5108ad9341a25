"""Answering rows: all are checked before a model is loaded, and then run in batches."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from afinar import progress
from afinar.data.chat import Chat
from afinar.data.contents import Row
from afinar.errors import InputError
from afinar.generation.sampling import GREEDY, Sampling
from afinar.generation.text import Answerer, Ask, Completion, room_for_answer


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    sampling: Sampling = GREEDY
    stop: Sequence[str] = ()

    def ask(self, prompt: Sequence[int], index: int = 0) -> Ask:
        return Ask(prompt, self.max_tokens, self.sampling.for_row(index), self.stop)


@dataclass(frozen=True)
class Prompts:
    """What one pass over the rows finds. No tokens are kept."""

    count: int
    longest: int
    """A prompt with the room for its answer."""
    fingerprint: str


def survey(rows: Iterable[Row], chat: Chat, config: Any, max_tokens: int) -> Prompts:
    count, longest, digest = 0, 0, hashlib.sha256()
    with progress.waiting("Tokenizing the prompts"):
        for row in rows:
            try:
                prompt = chat.question(row)
                length = len(prompt) + room_for_answer(config, prompt, max_tokens)
                if chat.vocabulary and max(prompt) >= chat.vocabulary:
                    raise InputError(
                        f"The model has no token {chat.tokenizer.decode(max(prompt))}."
                    )
            except InputError as error:
                raise InputError(f"{row.place}: {error}" if row.place else str(error)) from None
            count, longest = count + 1, max(longest, length)
            digest.update(np.array([*prompt, -1], "<i4").tobytes())
    return Prompts(count, longest, digest.hexdigest()[:12])


def answer_rows(
    answerer: Answerer,
    rows: Iterable[Row],
    count: int,
    decoding: Decoding,
    label: str,
    skipped: Collection[int] = (),
) -> Iterator[tuple[int, Completion]]:
    """Each answer with its row's number, as they end."""
    wanted = ((index, row) for index, row in enumerate(rows) if index not in skipped)
    asks = ((index, decoding.ask(answerer.chat.question(row), index)) for index, row in wanted)
    with progress.task(label, count, "rows", len(skipped)) as task:
        for answer in answerer.answers(asks):
            yield answer
            task.advance()
