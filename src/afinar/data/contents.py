"""The row that a record's values make: a conversation, or a text with any label."""

import hashlib
import itertools
import json
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from afinar.data.choices import choices_of, with_choices
from afinar.data.layouts import MEDIA, PAIR, Columns, find_layout
from afinar.data.turns import REASONING, ROLES, Message, is_answer, read_tools, read_turns
from afinar.data.values import as_json, as_text, as_truth, filled, is_blank, parsed, shown
from afinar.errors import InputError

_ROLE_KEYS = {"role", "from"}
_KWARGS = "chat_template_kwargs"
_SYSTEM_ROLES = ("system", "developer")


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
    tools: Sequence[Mapping[str, Any]] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template, such as `enable_thinking`."""
    pair: str | None = None
    """The second text of a pair to classify."""
    choices: Mapping[str, str] = field(default_factory=dict)
    """A multiple-choice question's, by letter. A pair that is asked has its two answers here."""
    verdicts: tuple[bool, ...] = ()
    """Whether each of the alternatives is a good answer."""

    @property
    def key(self) -> int:
        """56 bits that differ where two rows' contents do."""
        contents = ascii((self.messages, dict(self.record))).encode()
        return int.from_bytes(hashlib.blake2b(contents, digest_size=7).digest())


def make_row(record: Mapping[str, Any], columns: Columns, place: str) -> Row:
    parts = {part: record[name] for part, name in find_layout(tuple(record), columns).items()}
    if "text" in parts and columns.asks:
        parts = {"prompt": parts["text"]}
    if "text" in parts:
        return _text_row(parts, columns, Row([], place, record=record))
    if media := [part for part in MEDIA if parsed(parts.get(part)) not in (None, "", [])]:
        raise InputError(
            f"the model would not see its {media[0]}, since afinar reads only text. If the answers "
            "do not depend on that column, remove it"
        )
    parts |= _request(parts.get("prompt"))
    choices, verdicts = choices_of(parts), tuple[bool, ...]()
    if names := tuple(name for name in PAIR if name in parts):
        conversations, verdicts = _alternatives(parts, names), (True, False)
        if columns.asks:
            choices = {
                n: turns[-1]["content"] for n, turns in zip(names, conversations, strict=True)
            }
    elif columns.verdicts:
        conversations = (_checked(_judged(_conversation(with_choices(parts)))),)
        verdicts = (_verdict(parts["label"]),)
    elif columns.asks:
        conversations = (
            _asked(_conversation(with_choices(parts | {"completion": _expected(parts)}))),
        )
    else:
        conversations = (_checked(_conversation(with_choices(parts))),)
    compares = bool(columns.alternatives) or columns.verdicts
    return Row(
        conversations[0],
        place,
        label=None if is_blank(parts.get("label")) else as_text(str(parts["label"]), "the label"),
        record=record,
        alternatives=conversations if compares else (),
        tools=read_tools(parts.get("tools")),
        arguments=_arguments(parts),
        choices=choices,
        verdicts=verdicts if compares else (),
    )


def _verdict(label: Any) -> bool:
    if (verdict := as_truth(label)) is None:
        raise InputError(f"the label is {shown(label)}, not true or false")
    return verdict


def _judged(messages: list[Message]) -> list[Message]:
    """A label is about what follows the user's last turn."""
    asked = max((i for i, turn in enumerate(messages) if turn["role"] == "user"), default=0)
    return [*map(_as_context, messages[:asked]), *messages[asked:]]


def _text_row(parts: dict[str, Any], columns: Columns, row: Row) -> Row:
    label = "" if is_blank(parts.get("label")) else as_text(parts["label"], "the label")
    label = unicodedata.normalize("NFC", " ".join(label.split()))
    if not label and columns.task == "classify":
        raise InputError("the label is empty")
    texts = [parts[part] for part in ("text", "pair") if part in parts]
    if columns.task == "predict" and any(map(is_blank, texts)):  # it too has a line in the output
        return replace(row, label=label or None)
    pair = filled(parts["pair"], "the second text") if "pair" in parts else None
    return replace(row, text=filled(parts["text"], "the text"), label=label or None, pair=pair)


def _request(prompt: Any) -> dict[str, Any]:
    """OpenAI's preference files have a whole request in the place of a prompt."""
    if not (isinstance(prompt, dict) and "messages" in prompt):
        return {}
    return {"prompt": prompt["messages"]} | {key: prompt[key] for key in prompt.keys() & {"tools"}}


def _arguments(parts: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = as_json(parts.get(_KWARGS), dict, _KWARGS)
    if is_blank(switch := parts.get("enable_thinking")):
        return arguments
    if as_truth(switch) is None:
        raise InputError(f"enable_thinking is {switch!r}, not true or false")
    return arguments | {"enable_thinking": as_truth(switch)}


def _conversation(parts: dict[str, Any]) -> list[Message]:
    if "messages" in parts:
        turns = read_turns(parsed(parts["messages"]))
    else:
        prompt, completion = (_listed(parts[part]) for part in ("prompt", "completion"))
        if not isinstance(prompt, list):
            texts = [prompt, parts.get("input")]
            given = [as_text(text, "the prompt") for text in texts if not is_blank(text)]
            prompt = [{"role": "user", "content": filled("\n\n".join(given), "the prompt")}]
        if not isinstance(completion, list):
            completion = [{"role": "assistant", "content": completion}]
        context = map(_as_context, read_turns(prompt))
        turns = [*_history(parts.get("history")), *context, *read_turns(completion)]
    if not is_blank(parts.get("reasoning")):
        turns = _with_reasoning(turns, as_text(parts["reasoning"], "the reasoning"))
    if is_blank(parts.get("system")) or any(turn["role"] in _SYSTEM_ROLES for turn in turns):
        return turns
    return [*read_turns([{"role": "system", "content": parts["system"]}]), *turns]


def _listed(value: Any) -> Any:
    """The turns that a table's cell holds as JSON. Any other JSON is text."""
    found = parsed(value) if isinstance(value, str) and value.startswith("[") else None
    turns = found if isinstance(found, list) else ()
    roles = [turn.get("role") if isinstance(turn, dict) else None for turn in turns]
    return turns if roles and all(role in ROLES for role in roles) else value


def _with_reasoning(turns: list[Message], reasoning: str) -> list[Message]:
    """A column's reasoning is that of the last answer, unless the answer holds it already."""
    if reasoning.isalpha() and as_truth(reasoning) is not None:
        raise InputError(f"the reasoning is only '{reasoning}'. Name a switch enable_thinking")
    if not turns or not is_answer(last := turns[-1]):
        raise InputError("it has reasoning, and does not end with an answer")
    if REASONING in last or "</think>" in last["content"]:
        return turns
    return [*turns[:-1], last | {REASONING: reasoning}]


def _alternatives(parts: dict[str, Any], names: tuple[str, ...]) -> tuple[list[Message], ...]:
    """Each answer is a text, a turn, a list of turns, or a conversation that repeats the prompt."""
    prompt = parsed(parts["messages"]) if "messages" in parts else _listed(parts.get("prompt"))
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
    given = parsed(value)
    given = [given] if isinstance(given, dict) else given
    first = given[0] if isinstance(given, list) and given else None
    if isinstance(value, list | dict) or (isinstance(first, dict) and first.keys() & _ROLE_KEYS):
        return read_turns(given) or _answer_turns(None, name)
    return [{"role": "assistant", "content": filled(value, f"the {name} answer")}]


def _shared_turns(conversations: list[list[Message]]) -> list[Message]:
    """The turns that all begin with, and that none ends with."""
    columns = zip(*(turns[:-1] for turns in conversations), strict=False)
    same = itertools.takewhile(lambda turns: turns.count(turns[0]) == len(turns), columns)
    return [turns[0] for turns in same]


def _after_system(earlier: list[Message], turns: list[Message]) -> list[Message]:
    start = int(turns[0]["role"] in _SYSTEM_ROLES)
    return [*turns[:start], *earlier, *turns[start:]]


def _as_context(turn: Message) -> Message:
    return turn | {"weight": 0} if is_answer(turn) else turn


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges."""
    pairs = [] if is_blank(value) else parsed(value)
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise InputError("the history is not a list of [prompt, answer] pairs")
    roles = ("user", "assistant")
    return read_turns([{"role": roles[i], "content": pair[i]} for pair in pairs for i in (0, 1)])


def _expected(parts: dict[str, Any]) -> Any:
    """The answer of a row that is only asked may be absent, or any JSON."""
    given = parts.get("completion")
    first = given[0] if isinstance(given, list) and given else None
    if isinstance(given, list | dict) and not (
        isinstance(first, dict) and first.keys() & _ROLE_KEYS
    ):
        return json.dumps(given, ensure_ascii=False, default=str)
    return "" if is_blank(given) else given


def _asked(messages: list[Message]) -> list[Message]:
    """A conversation whose one answer is its last turn. That is empty if the row has none."""
    if not messages or messages[-1]["role"] != "assistant":
        messages = [*messages, {"role": "assistant", "content": ""}]
    *context, answer = messages
    if all(is_blank(message["content"]) for message in context):
        raise InputError("the prompt is empty")
    return [*map(_as_context, context), {key: answer[key] for key in answer if key != "weight"}]


def _checked(messages: list[Message]) -> list[Message]:
    """An assistant's turn that opens a conversation answers nothing, and is only context."""
    messages = [*map(_as_context, messages[:1]), *messages[1:]]
    answers = [message for message in messages if is_answer(message)]
    if any(is_blank(answer["content"]) and "tool_calls" not in answer for answer in answers):
        raise InputError("an answer is empty")
    if not answers:
        raise InputError("it has no assistant answer that follows a prompt")
    if all(is_answer(message) or is_blank(message["content"]) for message in messages):
        raise InputError("the prompt is empty")
    return messages
