"""Readying a row for a model's template: its reasoning, its arguments, its control tokens."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from afinar.data import literals
from afinar.data.answers import exchange
from afinar.data.contents import Row
from afinar.data.reasoning import THINK, split_reasoning, tags_in
from afinar.data.stops import Stops
from afinar.data.templates import ANSWERED, ASKED, REASONED, Template
from afinar.data.turns import REASONING, Message, is_answer
from afinar.errors import InputError

_THINKING_ON = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}

Note = Callable[[str], object]
"""Hears what a user should know of a row, in words that can follow its place."""


@dataclass(frozen=True)
class Style:
    """How a run wants its conversations written."""

    arguments: Mapping[str, Any] = field(default_factory=dict)
    """For the template. A row may override them."""
    drop_reasoning: bool = False
    parse_special: bool = False
    """Whether a special token that a turn spells is that token, and not text."""


class Readied(NamedTuple):
    template: Template
    """With the row's tools and arguments."""
    stops: Stops
    conversations: list[list[Message]]
    """One for each of the row's alternatives, or else its only one."""


class Prompter:
    """What one tokenizer's templates need. That for rows with tools is probed when one comes."""

    def __init__(self, tokenizer: Any, stop_tokens: Sequence[int], style: Style) -> None:
        self.tokenizer, self.style = tokenizer, style
        added = tokenizer.added_tokens_decoder
        self._declared = [added[index].content for index in stop_tokens if index in added]
        self._special = {each.content for each in added.values() if each.special}
        self._probed = cache(self._probe)
        self._switch = lru_cache(maxsize=64)(self._find_switch)

        # DeepSeek frames a turn with added tokens that are not marked as special.
        frames = "".join(each.probe([ASKED, ANSWERED, ASKED]) or "" for each, _ in self.plain)
        framing = {each.content for each in added.values() if each.content in frames}
        thinking = {tag.strip() for tag in THINK}
        self.control_tokens = {*self._special, *self._declared, *(framing - thinking)}
        self._controls = literals.pattern_of(self.control_tokens)
        self._controls_in_answers = literals.pattern_of(self.control_tokens - thinking)

    @property
    def plain(self) -> list[tuple[Template, Stops]]:
        """The template for rows without tools. A tokenizer may have none but that for tools."""
        try:
            return [self._probed(False)]
        except InputError:
            return []

    @property
    def templates(self) -> list[tuple[Template, Stops]]:
        try:
            return [*self.plain, self._probed(True)]
        except InputError:
            return self.plain

    def ready(self, row: Row, note: Note, may_turn_thinking_on: bool = True) -> Readied:
        template, stops = self._probed(bool(row.tools))
        conversations = [
            [self._restated(message, template, stops) for message in messages]
            for messages in row.alternatives or [row.messages]
        ]
        for messages in conversations:
            template.check(messages, row.tools)
        for name in row.arguments:
            if not template.reads(name):
                note(f"the chat template does not read the argument {name}.")
        tools, own = literals.broken([list(row.tools), dict(row.arguments)], self._controls)
        arguments = {**self.style.arguments, **own}
        reasons = may_turn_thinking_on and any(_reasons(each, template) for each in conversations)
        if reasons and (switch := self._switch(bool(row.tools), json.dumps(arguments))):
            arguments[switch] = _THINKING_ON[switch]
            setting = f"{switch}={json.dumps(arguments[switch])}"
            note(
                f"the answer has reasoning, so its prompt is made with {setting}. Set that in use."
            )
        return Readied(replace(template, tools=tools, arguments=arguments), stops, conversations)

    def as_text(self, text: str) -> str:
        """As it would be in a turn."""
        return str(literals.broken(text, self._controls))

    def _probe(self, for_tools: bool) -> tuple[Template, Stops]:
        template = Template.of(self.tokenizer, self.style.arguments, for_tools)
        return template, Stops.of(template, self._declared, sorted(self._special))

    def _restated(self, message: Message, template: Template, stops: Stops) -> Message:
        """With its reasoning where the template looks for it, and no control token in its text."""
        if message["role"] != "assistant":
            return dict(literals.broken(message, self._controls))
        thought, bare = split_reasoning(message, tags_in(template.source))
        if thought and (self.style.drop_reasoning or template.reads_reasoning):
            is_kept = thought.text and not self.style.drop_reasoning
            message = bare | {REASONING: thought.text} if is_kept else bare
        content = message["content"]
        while stop := next(filter(content.rstrip().endswith, stops.tokens), None):
            content = content.rstrip().removesuffix(stop)  # the template writes the one that is due
        return dict(literals.broken(message | {"content": content}, self._controls_in_answers))

    def _find_switch(self, for_tools: bool, arguments: str) -> str | None:
        """The argument that a template needs, beside those given, before it admits reasoning."""
        (template, stops), given = self._probed(for_tools), json.loads(arguments)
        if any(given.get(name) is False for name in _THINKING_ON):
            return None
        for name in (None, *_THINKING_ON):
            tried = {name: _THINKING_ON[name]} | given if name else given
            with suppress(InputError):
                exchange(replace(template, arguments=tried), stops, [ASKED], REASONED)
                return name
        return None


def _reasons(messages: list[Message], template: Template) -> bool:
    tags = tags_in(template.source)
    thoughts = (split_reasoning(message, tags)[0] for message in messages if is_answer(message))
    return any(thought and thought.text for thought in thoughts)
