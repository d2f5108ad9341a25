"""Rendering conversations with a model's chat template, and finding the answers in the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from afinar.checkpoint import Array, Checkpoint
from afinar.data.contents import Message, Row, is_answer
from afinar.errors import InputError
from afinar.nn.loading import load_tokenizer

_MARKER = "\ue000answer\ue001"  # private-use characters, which no template or row has


@dataclass(frozen=True)
class Chat:
    """How one model reads a conversation. Without a template, it is the texts end to end."""

    tokenizer: Any
    known_stops: list[int]
    """An encoder has none, and needs none."""
    vocabulary: int | None = None
    """How many tokens the model has an embedding for."""

    @staticmethod
    def of(model: Checkpoint) -> "Chat":
        tokenizer = load_tokenizer(model)
        stops = dict.fromkeys([tokenizer.eos_token_id, *model.files.stop_tokens])
        known = [token for token in stops if token is not None]
        return Chat(tokenizer, known, model.config.get("vocab_size"))

    @property
    def stop_tokens(self) -> list[int]:
        if not self.known_stops:
            raise InputError("The model has no end token in its tokenizer or its config.")
        return self.known_stops

    @cached_property
    def start_tokens(self) -> list[int]:
        """The BOS, if the tokenizer puts one before a text."""
        first = self.tokenizer.encode("a")[:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    def prompt(self, messages: list[Message]) -> list[int]:
        """The tokens from which the model is to write the next answer."""
        return list(self._tokenize([self._render(messages, opening_answer=True)])["input_ids"][0])

    def encode(self, rows: Sequence[Row]) -> Iterator[tuple[Array, Array]]:
        """Each row's tokens, and which are supervised: the answers and their end tokens."""
        drafts = [self._draft(row) for row in rows]
        found = self._tokenize([text for text, _ in drafts])
        for row, (text, spans), tokens, offsets in zip(
            rows, drafts, found["input_ids"], found["offset_mapping"], strict=True
        ):
            begins, ends = np.fromiter(chain.from_iterable(offsets), np.int64).reshape(-1, 2).T
            supervised = np.zeros(len(tokens) + 1, np.bool_)
            for turn, (start, stop) in spans.items():
                # A token may reach back into the space before an answer, but not into other text.
                reach = len(text[:start].rstrip())
                inside = (begins >= start) | ((begins >= reach) & (ends > start))
                if not (own := np.flatnonzero(inside & (begins < stop))).size:
                    continue
                last = self._end_of_turn(tokens, own[-1])
                if last is None and turn == len(row.messages) - 1:
                    tokens[own[-1] + 1 :] = self.stop_tokens[:1]
                    last = own[-1] + 1
                supervised[own[0] : (last or own[-1]) + 1] = True
            supervised[0] = False  # nothing predicts the first token
            yield np.array(tokens, np.int32), supervised[: len(tokens)]

    def _draft(self, row: Row) -> tuple[str, dict[int, tuple[int, int]]]:
        """A conversation's text, and the span in it of each turn that is an answer."""
        turns = [turn for turn, message in enumerate(row.messages) if is_answer(message)]
        try:
            text = self._render(row.messages)
            return text, {turn: self._answer_span(row.messages, turn, text) for turn in turns}
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None

    def _answer_span(self, messages: list[Message], turn: int, text: str) -> tuple[int, int]:
        """Where an answer is in the final text, even if the template trims or rewrites it."""
        marked = [*messages[:turn], {**messages[turn], "content": _MARKER}, *messages[turn + 1 :]]
        before, marker, after = self._render(marked).partition(_MARKER)
        if not marker:
            return 0, 0  # the template leaves this turn out
        start = _common_length(before, text)
        stop = len(text) - _common_length(after[::-1], text[start:][::-1])
        # Whatever the template puts between its prompt and the answer, the model has to write.
        prompt = self._render(messages[:turn], opening_answer=True) if turn else ""
        return (len(prompt) if prompt and before.startswith(prompt) else start), stop

    def _end_of_turn(self, tokens: list[int], last: int) -> int | None:
        """The index of the special token that closes an answer, perhaps after some space."""
        for index in range(last + 1, len(tokens)):
            if tokens[index] in self.closers:
                return index
            if self.tokenizer.decode(tokens[index]).strip():
                break
        return None

    @cached_property
    def closers(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder
        return {*self.stop_tokens, *(index for index, token in added.items() if token.special)}

    def _render(self, messages: list[Message], opening_answer: bool = False) -> str:
        if not self.tokenizer.chat_template:
            return "".join(message["content"] for message in messages)
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opening_answer
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"the chat template refuses this conversation: {error}") from None
        return text

    def _tokenize(self, texts: list[str]) -> Any:
        # A template writes its own BOS, so the tokenizer must not add a second one.
        plain = not self.tokenizer.chat_template
        return self.tokenizer(texts, add_special_tokens=plain, return_offsets_mapping=True)


def _common_length(first: str, second: str) -> int:
    """How many characters two texts begin with in common."""
    if second.startswith(first):
        return len(first)
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
