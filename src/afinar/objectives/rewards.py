"""Scoring the network's answers with `eval`'s metrics, or the user's functions."""

import math
from collections.abc import Sequence

import numpy as np

from afinar.checkpoint import Array
from afinar.data.chat import Chat
from afinar.data.rows import Row, Rows
from afinar.data.store import Example
from afinar.data.values import as_truth
from afinar.errors import InputError
from afinar.evaluation import judges
from afinar.evaluation.answering import with_opening
from afinar.evaluation.metrics import CHOICE, METRICS
from afinar.evaluation.questions import Judges, candidates, check_rows, question, score_of


class Rewards:
    """Holds the rows, since a reward may read any of their columns."""

    def __init__(self, functions: Judges, weights: Sequence[float] | None) -> None:
        self._functions, self._rows = functions, dict[int, Row]()
        self.weights = np.array(weights or [1.0] * len(functions))

    @property
    def names(self) -> list[str]:
        """A function is known by its own name, where that tells it from the others."""
        short = [name.rpartition(":")[2] for name in self._functions]
        return short if len(set(short)) == len(short) else list(self._functions)

    def learn(self, rows: Rows) -> None:
        listed = list(rows)
        check_rows(rows.name, listed, self._functions)
        bad = (row for row in listed if as_truth(row.label) is False)
        if self._functions.keys() & METRICS.keys() and (row := next(bad, None)):
            raise InputError(f"{row.place}: its label marks the expected answer as bad.")
        self._rows |= {row.key: row for row in listed}

    def asked(self, prompt: Example) -> str:
        return question(self._rows[prompt.key]).prompt

    def scores(self, prompt: Example, texts: Sequence[str]) -> Array:
        """[answers, functions]. NaN where a function gave None, to say that it does not apply."""
        row = self._rows[prompt.key]
        found = [
            [
                score_of(row, name, judge, _chosen(row, text) if name == CHOICE else text, math.nan)
                for name, judge in self._functions.items()
            ]
            for text in texts
        ]
        return np.array(found)


def text_of(answer: Example, chat: Chat) -> str:
    """As `eval` would judge it."""
    prompt, written = answer.tokens[: -answer.targets], answer.tokens[-answer.targets :]
    said = (written if answer.cut else written[:-1]).tolist()
    text = chat.tokenizer.decode(said, clean_up_tokenization_spaces=False)
    return with_opening(chat, prompt.tolist(), text)


def _chosen(row: Row, text: str) -> str:
    """In `eval` the likeliest choice is taken. Here the answer must be one."""
    return next((each for each in candidates(row)[0] if judges.match(text, each)), text)
