"""Rendering conversations with a model's chat template, and finding the answers in the result."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2
import numpy as np

from afinar.checkpoint import Array, Checkpoint
from afinar.data.rows import Message, is_answer
from afinar.errors import InputError
from afinar.nn.loading import load_tokenizer

_MARKER = "\ue000answer\ue001"  # private-use characters, which no template or row has


@dataclass(frozen=True)
class Chat:
    """How one model reads a conversation. Without a template, it is the texts end to end."""

    tokenizer: Any
    stop_tokens: list[int]

    @staticmethod
    def of(model: Checkpoint) -> "Chat":
        tokenizer = load_tokenizer(model)
        stops = dict.fromkeys([tokenizer.eos_token_id, *model.files.stop_tokens])
        if not (known := [token for token in stops if token is not None]):
            raise InputError(f"{model.name} has no end token in its tokenizer or its config.")
        return Chat(tokenizer, known)

    def prompt(self, messages: list[Message]) -> list[int]:
        """The tokens from which the model is to write the next answer."""
        return list(self._tokenize(self._render(messages, opening_answer=True))["input_ids"])

    def encode(self, messages: list[Message]) -> tuple[Array, Array]:
        """A conversation's tokens, and which are supervised: the answers and their end tokens."""
        text = self._render(messages)
        encoded = self._tokenize(text)
        tokens, offsets = list(encoded["input_ids"]), encoded["offset_mapping"]
        supervised = np.zeros(len(tokens) + 1, np.bool_)
        for turn, message in enumerate(messages):
            if not is_answer(message):
                continue
            start, stop = self._answer_span(messages, turn, text)
            # A token may reach back into the space before an answer, but not into other text.
            own = [
                index
                for index, (begin, end) in enumerate(offsets)
                if begin < stop
                and (begin >= start or (end > start and text[begin:start].isspace()))
            ]
            if not own:
                continue
            last = self._end_of_turn(tokens, own[-1])
            if last is None and turn == len(messages) - 1:
                tokens[own[-1] + 1 :] = self.stop_tokens[:1]
                last = own[-1] + 1
            supervised[own[0] : (last or own[-1]) + 1] = True
        supervised[0] = False  # nothing predicts the first token
        return np.array(tokens, np.int32), supervised[: len(tokens)]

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
            if tokens[index] in self._closers:
                return index
            if self.tokenizer.decode(tokens[index]).strip():
                break
        return None

    @cached_property
    def _closers(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder
        return {*self.stop_tokens, *(index for index, token in added.items() if token.special)}

    def _render(self, messages: list[Message], opening_answer: bool = False) -> str:
        if not self.tokenizer.chat_template:
            return "".join(message["content"] for message in messages)
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opening_answer
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refuses this conversation: {error}") from None
        return text

    def _tokenize(self, text: str) -> Any:
        # A template writes its own BOS, so the tokenizer must not add a second one.
        plain = not self.tokenizer.chat_template
        return self.tokenizer(text, add_special_tokens=plain, return_offsets_mapping=True)


def _common_length(first: str, second: str) -> int:
    """How many characters two texts begin with in common."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
