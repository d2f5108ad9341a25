"""The row that a record's values make: a conversation, or a text with any label."""

import itertools
import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from afinar.data.layouts import Columns, find_layout, plain
from afinar.errors import InputError

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_ROLE_KEYS = {"role", "from"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class Row:
    messages: list[Message]
    """A conversation, or nothing if the row is a text."""
    place: str
    """Its file and line."""
    text: str = ""
    label: str | None = None
    continued: bool = False
    """Whether the next row holds more of the same text."""
    record: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """All of its columns, as the file has them."""
    alternatives: tuple[list[Message], ...] = ()
    """The conversation with each of several answers to one prompt. `messages` is the first."""


def is_answer(message: Message) -> bool:
    """An assistant's turn with a `weight` of 0 is only context."""
    return message.get("role") == "assistant" and message.get("weight") != 0


def make_row(record: Mapping[str, Any], columns: Columns, place: str) -> Row:
    layout = find_layout(tuple(record), columns)
    parts = {part: record[name] for part, name in layout.items()}
    if columns.alternatives:
        each = _alternatives(parts, columns.alternatives)
        return Row(each[0], place, record=record, alternatives=each)
    if "text" not in parts:
        return Row(_checked(_conversation(parts)), place, record=record)
    label = "" if _is_blank(parts.get("label")) else _text(parts["label"], "the label")
    label = unicodedata.normalize("NFC", " ".join(label.split()))
    if not label and columns.task == "classify":
        raise InputError("the label is empty")
    may_be_blank = columns.task == "predict"  # its output has a line for every row
    text = "" if may_be_blank and _is_blank(parts["text"]) else _filled(parts["text"], "the text")
    return Row([], place, text, label or None, record=record)


def _conversation(parts: dict[str, Any]) -> list[Message]:
    if "messages" in parts:
        turns = _turns(_parsed(parts["messages"]))
    else:
        prompt, completion = parts["prompt"], parts["completion"]
        if not isinstance(prompt, list):
            texts = [prompt, parts.get("input")]
            given = [_text(text, "the prompt") for text in texts if not _is_blank(text)]
            prompt = [{"role": "user", "content": _filled("\n\n".join(given), "the prompt")}]
        if not isinstance(completion, list):
            completion = [{"role": "assistant", "content": completion}]
        context = map(_as_context, _turns(prompt))
        turns = [*_history(parts.get("history")), *context, *_turns(completion)]
    if _is_blank(parts.get("system")) or any(turn["role"] == "system" for turn in turns):
        return turns
    return [*_turns([{"role": "system", "content": parts["system"]}]), *turns]


def _alternatives(parts: dict[str, Any], names: tuple[str, ...]) -> tuple[list[Message], ...]:
    """Each answer is a text, a turn, a list of turns, or a conversation that repeats the prompt."""
    prompt = _parsed(parts["messages"]) if "messages" in parts else parts.get("prompt")
    answers = [_answer_turns(parts[name], name) for name in names]
    if not all(answer[0]["role"] == "assistant" for answer in answers):
        shared = _shared_turns(answers)
        if not shared or any(answer[len(shared)]["role"] != "assistant" for answer in answers):
            raise InputError(f"{' and '.join(names)} do not answer the same prompt")
        texts = [turn["content"].strip() for turn in shared]
        if isinstance(prompt, str) and prompt.strip() not in ("", *texts):
            raise InputError(f"the prompt is not the one that {' and '.join(names)} begin with")
        prompt, answers = shared, [answer[len(shared) :] for answer in answers]
    elif prompt is None:
        raise InputError(f"{' and '.join(names)} have no prompt. See --prompt-column")
    around = {part: parts[part] for part in ("input", "system") if part in parts}
    history = [_as_context(turn) for turn in _history(parts.get("history"))]
    made = (_conversation(around | {"prompt": prompt, "completion": each}) for each in answers)
    return tuple(_checked(_after_system(history, turns)) for turns in made)


def _answer_turns(value: Any, name: str) -> list[Message]:
    given = _parsed(value)
    given = [given] if isinstance(given, dict) else given
    first = given[0] if isinstance(given, list) and given else None
    if isinstance(value, list | dict) or (isinstance(first, dict) and first.keys() & _ROLE_KEYS):
        return _turns(given) or _answer_turns(None, name)
    return [{"role": "assistant", "content": _filled(value, f"the {name} answer")}]


def _shared_turns(conversations: list[list[Message]]) -> list[Message]:
    """The turns that all begin with, and that none ends with."""
    columns = zip(*(turns[:-1] for turns in conversations), strict=False)
    same = itertools.takewhile(lambda turns: turns.count(turns[0]) == len(turns), columns)
    return [turns[0] for turns in same]


def _after_system(earlier: list[Message], turns: list[Message]) -> list[Message]:
    start = int(turns[0]["role"] == "system")
    return [*turns[:start], *earlier, *turns[start:]]


def _as_context(turn: Message) -> Message:
    return turn | {"weight": 0} if is_answer(turn) else turn


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges."""
    pairs = [] if _is_blank(value) else _parsed(value)
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise InputError("the history is not a list of [prompt, answer] pairs")
    roles = ("user", "assistant")
    return _turns([{"role": roles[i], "content": pair[i]} for pair in pairs for i in (0, 1)])


def _parsed(value: Any) -> Any:
    """A table's cell can hold a list only as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _turns(value: Any) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise InputError("the conversation is not a list of objects with a role and a content")
    return [_turn(turn) for turn in value]


def _turn(given: Mapping[str, Any]) -> Message:
    # Parquet gives every turn the keys that any of them has.
    turn = {key.strip().lower(): value for key, value in given.items() if value is not None}
    name = turn.pop("role", None) or turn.pop("from", None)
    role = _SHAREGPT_ROLES.get(plain(str(name)), plain(str(name)))
    if role not in _ROLES:
        raise InputError(f"role {name!r} is not one of {', '.join([*_ROLES, *_SHAREGPT_ROLES])}")
    if turn.get("weight", 1) not in (0, 1):
        raise InputError(f"a turn's weight is {turn['weight']!r}, and can be only 0 or 1")
    content = turn.pop("content" if "content" in turn else "value", None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    return {"role": role, "content": _text(content, f"the {role}'s text"), **turn}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _checked(messages: list[Message]) -> list[Message]:
    if any(is_answer(message) and _is_blank(message["content"]) for message in messages):
        raise InputError("an answer is empty")
    if not any(map(is_answer, messages[1:])):
        raise InputError("it has no assistant answer that follows a prompt")
    if all(is_answer(message) or _is_blank(message["content"]) for message in messages):
        raise InputError("the prompt is empty")
    return messages


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _filled(value: Any, what: str) -> str:
    if _is_blank(value):
        raise InputError(f"{what} is empty")
    return _text(value, what)


def _text(value: Any, what: str) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float) and value == value:
        return str(value)
    if not isinstance(value, str):
        raise InputError(f"{what} is {json.dumps(value, default=repr)[:40]}, not a string")
    if not value.isascii() and _LONE_SURROGATE.search(value):
        raise InputError(f"{what} has half of a character, such as a cut emoji")
    return value
