"""Conversations as one model's tokens: prompts to answer, and sequences to train on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from afinar.checkpoint import Array, Checkpoint
from afinar.data import literals
from afinar.data.answers import Exchange, threads
from afinar.data.contents import Row
from afinar.data.prompting import Note, Prompter, Readied, Style
from afinar.data.templates import Template, Tools
from afinar.data.turns import Message, is_answer
from afinar.errors import InputError
from afinar.nn.loading import load_tokenizer

Sequences = Iterator[tuple[Array, Array]]
"""The tokens of each, and which of them the model must write."""


def _unheard(note: str) -> None:
    pass


@dataclass(frozen=True)
class Chat:
    """How one model reads a conversation. Without a template, it is the texts end to end."""

    tokenizer: Any
    known_stops: list[int]
    """Those that the model declares. An encoder has none, and needs none."""
    vocabulary: int | None = None
    """How many tokens the model has an embedding for."""
    style: Style = field(default_factory=Style)

    @staticmethod
    def of(model: Checkpoint, style: Style | None = None) -> "Chat":
        tokenizer = load_tokenizer(model)
        stops = dict.fromkeys([tokenizer.eos_token_id, *model.files.stop_tokens])
        known = [token for token in stops if token is not None]
        chat = Chat(tokenizer, known, model.config.get("vocab_size"), style or Style())
        for name in chat.style.arguments:
            if not any(template.reads(name) for template, _ in chat.prompter.templates):
                raise InputError(f"The chat template of {model.name} has no argument '{name}'.")
        return chat

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.tokenizer, self.known_stops, self.style)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Those that the model declares, and any others with which its template ends a turn."""
        spelt = [token for _, stops in self.prompter.templates for token in stops.tokens]
        found = [*self.known_stops, *self.tokenizer.convert_tokens_to_ids(spelt)]
        if not found:
            raise InputError("The model has no end token in its tokenizer or its config.")
        return list(dict.fromkeys(found))

    @cached_property
    def start_tokens(self) -> list[int]:
        """What the tokenizer puts before a text: the BOS, if anything."""
        found = self.tokenizer("a", return_special_tokens_mask=True)
        return list(found["input_ids"][: [*found["special_tokens_mask"], 0].index(0)])

    @property
    def ends_every_prompt(self) -> bool:
        """Whether the tokenizer, left to itself, would put an end token after one."""
        return (
            not self.tokenizer.chat_template and self.tokenizer.encode("a")[-1] in self.known_stops
        )

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Tools = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The tokens from which the model is to write the next answer."""
        row = Row(list(messages), "", tools=tools, arguments=arguments or {})
        template, _, [turns] = self._ready(row, _unheard, may_turn_thinking_on=False)
        return self._prompt(template, turns)

    def question(self, row: Row) -> list[int]:
        """The prompt of a row's last answer, as it is in training."""
        template, _, [turns, *_] = self._ready(row, _unheard)
        last = max(turn for turn, message in enumerate(turns) if is_answer(message))
        return self._prompt(template, turns[:last])

    def encode(self, row: Row, note: Note = _unheard) -> list[Sequences]:
        """The sequences that each of a row's alternatives needs, or that its conversation does."""
        template, stops, conversations = self._ready(row, note)

        def sequences(turns: list[Message]) -> Sequences:
            for thread in threads(template, stops, turns):
                if any(each.loses_text for each in thread):
                    note("the chat template leaves out the text beside a call.")
                texts = (self._meant(each.prompt + each.written) for each in thread)
                if any(map(literals.is_broken, texts)):
                    note("a special token that a turn spells stays text. See --parse-special.")
                yield from self._sequences(thread, self._opening(template))

        return [sequences(turns) for turns in conversations]

    def _ready(self, row: Row, note: Note, may_turn_thinking_on: bool = True) -> Readied:
        readied = self.prompter.ready(row, note, may_turn_thinking_on)
        if not (opening := self._opening(readied.template)):
            return readied
        # A prompt that spells the BOS gets no second one.
        spelt = self.prompter.as_text(self.tokenizer.decode(opening))
        conversations = [
            [first | {"content": first["content"].removeprefix(spelt)}, *others]
            for first, *others in readied.conversations
        ]
        return readied._replace(conversations=conversations)

    def _prompt(self, template: Template, turns: list[Message]) -> list[int]:
        text = self._meant(template.render(turns, opening_answer=True))
        return self._opening(template) + literals.tokenize(self.tokenizer, [text])[0]

    def _opening(self, template: Template) -> list[int]:
        """A template writes its own BOS. An end token that the tokenizer adds is left out."""
        return self.start_tokens if template.is_absent else []

    def _meant(self, text: str) -> str:
        return literals.mended(text) if self.style.parse_special else text

    def _sequences(self, thread: list[Exchange], opening: list[int]) -> Sequences:
        """Where one token would span a prompt and its answer, later prompts hold that token, and
        not those that were trained. So the sequence ends there."""
        tokens, supervised, stop = list(opening), [False] * len(opening), ""
        for each in thread:
            asked, answer, whole = self._tokens(stop, each)
            supervised += [False] * len(asked) + [True] * len(answer)
            if asked + answer != whole:
                yield _arrays(tokens + asked + answer, supervised)
                supervised = [False] * (len(tokens) + len(whole))
            tokens += whole
            stop = each.stop
        if any(supervised):
            yield _arrays(tokens, supervised)

    def _tokens(self, stop: str, each: Exchange) -> tuple[list[int], list[int], list[int]]:
        """The tokens of the prompt alone, of the answer after those, and of the two as one text.

        `stop` ends the answer before. After it, a prompt is tokenized as it is in the whole text.
        """
        prompt, written = stop + self._meant(each.prompt), self._meant(each.written)
        # No token reaches back over a stop token, so only the prompt's end is tokenized again.
        end = prompt[max(prompt.rfind(each.stop), 0) :] if each.stop else prompt
        texts = [stop, prompt, end, end + written]
        old, asked, alone, together = literals.tokenize(self.tokenizer, texts)
        answer = together[len(alone) :]
        whole = asked + answer
        if alone + answer != together:
            answer = literals.tokenize_following(self.tokenizer, written)
            [whole] = literals.tokenize(self.tokenizer, [prompt + written])
        if not answer or answer[-1] not in self.stop_tokens:
            answer = [*answer, self.stop_tokens[0]]
        return asked[len(old) :], answer, whole[len(old) :]


def _arrays(tokens: list[int], supervised: list[bool]) -> tuple[Array, Array]:
    flags = np.array(supervised, np.bool_)
    flags[0] = False  # nothing predicts the first token
    return np.array(tokens, np.int32), flags
