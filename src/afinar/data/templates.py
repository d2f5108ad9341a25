"""Running a chat template, and learning from a few probes what it wants and what it drops."""

import inspect
import json
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from afinar.data.turns import REASONING, Message
from afinar.errors import InputError

Tools = Sequence[Mapping[str, Any]]

_END_TO_END = "{% for message in messages %}{{ message.content }}{% endfor %}"
_OTHER_TEMPLATE = "Give it another with --chat-template"
_RESERVED = {"messages", "conversations"} | (
    inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {"documents"}
)
"""Names that transformers would take as its own arguments, and not as the template's."""

# Each probe holds words that a template must show, if it loses nothing.
_WORD = re.compile(r"Probe[A-Z]\w+")
_GARBLED = (
    "{'key': 'Probe",
    "{'type': 'text'",
    "'type': 'thinking'",
    '"type": "thinking"',
    '\\"key\\"',
)
"""Parts that are printed whole, arguments as Python prints them, or JSON within JSON."""
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "Any text."}},
    "required": ["key"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "look_up", "description": "ProbeTool", "parameters": _PARAMETERS},
    }
]


def _call(word: str, **named: str) -> dict[str, Any]:
    return named | {"type": "function", "function": {"name": "look_up", "arguments": {"key": word}}}


def _calling(*calls: dict[str, Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


_SYSTEM = {"role": "system", "content": "ProbeSystem"}
ASKED = {"role": "user", "content": "ProbeQuestion"}
ANSWERED = {"role": "assistant", "content": "ProbeAnswer"}
REASONED = ANSWERED | {REASONING: "ProbeReasoning"}
CALLED = _calling(_call("ProbeAnswer", id="call00001"))
RESULT = {"role": "tool", "name": "look_up", "tool_call_id": "call00001", "content": "ProbeResult"}
_CALLED_TWICE = _calling(*CALLED["tool_calls"], _call("ProbeOther", id="call00002"))

Quirk = Callable[[Sequence[Message]], list[Message]]
"""Restates a conversation in the form that some templates want."""


def _text_in_parts(messages: Sequence[Message]) -> list[Message]:
    return [each | {"content": _parts(each["content"])} for each in messages]


def _parts(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _reasoning_in_parts(messages: Sequence[Message]) -> list[Message]:
    def restated(message: Message) -> Message:
        thought = {"type": "thinking", "thinking": message[REASONING]}
        return message | {"content": [thought, *_parts(message["content"])]}

    return [restated(each) if each.get(REASONING) else each for each in messages]


def _reasoning_always(messages: Sequence[Message]) -> list[Message]:
    return [{REASONING: ""} | each if each["role"] == "assistant" else each for each in messages]


def _arguments_as_text(messages: Sequence[Message]) -> list[Message]:
    def restated(call: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return [
        each | {"tool_calls": [*map(restated, each["tool_calls"])]}
        if "tool_calls" in each
        else each
        for each in messages
    ]


def _calls_with_ids(messages: Sequence[Message]) -> list[Message]:
    """Nine letters and digits, as Mistral wants. Results answer the calls in their order."""
    restated, waiting = [], deque[str]()
    for message in messages:
        if "tool_calls" in message:
            calls = [
                {"id": f"c{zlib.crc32(ascii([place, call]).encode()):08x}"} | call
                for place, call in enumerate(message["tool_calls"])
            ]
            message, waiting = message | {"tool_calls": calls}, deque(call["id"] for call in calls)
        elif message["role"] == "tool" and waiting:
            message = {"tool_call_id": waiting.popleft()} | message
        restated.append(message)
    return restated


_QUIRKS: list[tuple[Quirk, list[Message]]] = [
    (_text_in_parts, [ASKED, ANSWERED]),
    (_reasoning_always, [ASKED, ANSWERED]),
    (_reasoning_in_parts, [ASKED, REASONED]),
    (_arguments_as_text, [ASKED, CALLED]),
    (_calls_with_ids, [ASKED, _calling(_call("ProbeAnswer"))]),
]
"""A template has a quirk if it shows the probe with it, and not without."""

_FEATURES: dict[str, tuple[Callable[[Message], bool], list[Message]]] = {
    "a system message": (lambda m: m["role"] in ("system", "developer"), [_SYSTEM, ASKED]),
    "tool calls": (lambda m: "tool_calls" in m, [ASKED, CALLED]),
    "several calls in one turn": (
        lambda m: len(m.get("tool_calls", ())) > 1,
        [ASKED, _CALLED_TWICE],
    ),
    "a tool's result": (
        lambda m: m["role"] == "tool",
        [ASKED, _calling(_call("", id="call00001")), RESULT],
    ),
}
"""What a template may leave out without a word: which turns have it, and a probe for it."""


@dataclass(frozen=True)
class Template:
    """A tokenizer's template, with its tools and arguments. With none, texts are run together."""

    tokenizer: Any
    source: str
    tools: Tools
    arguments: Mapping[str, Any]
    quirks: tuple[Quirk, ...] = ()

    @staticmethod
    def of(tokenizer: Any, arguments: Mapping[str, Any], for_tools: bool) -> "Template":
        """A tokenizer may have a second template, for conversations with tools."""
        tools = _TOOLS if for_tools else None
        try:
            source = tokenizer.get_chat_template(tools=tools) if tokenizer.chat_template else None
        except ValueError as error:
            raise InputError(f"the model has no template for this conversation: {error}") from None
        template = Template(tokenizer, source or _END_TO_END, tools or (), arguments)
        for quirk, probe in _QUIRKS:
            restating = replace(template, quirks=(*template.quirks, quirk))
            if not template.shows(probe) and restating.shows(probe):
                template = restating
        return template

    def render(self, messages: Sequence[Message], opening_answer: bool = False) -> str:
        if "developer" not in self.source:  # OpenAI's newer name for the system
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        for quirk in self.quirks:
            messages = quirk(messages)
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages),
                tools=list(self.tools) or None,
                chat_template=self.source,
                add_generation_prompt=opening_answer,
                tokenize=False,
                **{name: value for name, value in self.arguments.items() if self.reads(name)},
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"the chat template refuses this conversation: {error}") from None
        return text

    def probe(self, messages: Sequence[Message]) -> str | None:
        """A conversation's text, which opens an answer unless it ends with one; None if refused."""
        try:
            return self.render(messages, opening_answer=messages[-1]["role"] != "assistant")
        except InputError:
            return None

    def shows(self, messages: Sequence[Message]) -> bool:
        """Whether a probe comes out whole."""
        text = self.probe(messages) or ""
        words = _WORD.findall(str(messages))
        return all(word in text for word in words) and not any(map(text.__contains__, _GARBLED))

    def reads(self, argument: str) -> bool:
        return argument in _words(self.source) and argument not in _RESERVED

    def check(self, messages: Iterable[Message], tools: Tools) -> None:
        """Refuse a conversation of which the template would drop a part."""
        lost = [what for m in messages for what in self._dropped if _FEATURES[what][0](m)]
        if tools and not self._lists_tools:
            lost.append("tools")
        if lost:
            whose = "with no chat template, the model" if self.is_absent else "the chat template"
            raise InputError(f"{whose} has no place for {lost[-1]}. {_OTHER_TEMPLATE}")

    @property
    def is_absent(self) -> bool:
        return self.source == _END_TO_END

    @cached_property
    def reads_reasoning(self) -> bool:
        """Whether it ever shows a turn's reasoning. Some do only if thinking, or before a call."""
        thinking = replace(self, arguments={**self.arguments, "enable_thinking": True})
        answers = (REASONED, CALLED | {REASONING: REASONED[REASONING]})
        return any(thinking.shows([ASKED, answer]) for answer in answers)

    @cached_property
    def _dropped(self) -> list[str]:
        """One that the template refuses is not among them: it will say why by itself."""
        probes = {what: probe for what, (_, probe) in _FEATURES.items() if self.probe(probe)}
        return [what for what, probe in probes.items() if not self.shows(probe)]

    @cached_property
    def _lists_tools(self) -> bool:
        text = self.probe([ASKED])
        return text is None or "ProbeTool" in text or "look_up" in text


@cache
def _words(source: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", source))
