"""Reading conversations from JSON Lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afinar.errors import InputError, refuse_any, suggestion

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")
_DEFAULT_COLUMNS = ("prompt", "completion")


@dataclass(frozen=True)
class Row:
    messages: list[Message]
    place: str
    """Its file and line."""


def is_answer(message: Message) -> bool:
    """An assistant's turn with a `weight` of 0 is only context."""
    return message.get("role") == "assistant" and message.get("weight") != 0


def read_rows(path: Path, columns: tuple[str, str] | None = None) -> list[Row]:
    """Each line holds `messages`, or a prompt and a completion under the names in `columns`."""
    rows, problems = [], []
    for number, line in _lines(path):
        try:
            rows.append(Row(_messages(json.loads(line), columns), f"{path}, line {number}"))
        except json.JSONDecodeError as error:
            problems.append(f"line {number}: not a JSON object on one line ({error.msg})")
        except InputError as error:
            problems.append(f"line {number}: {error}")
    refuse_any(problems, f"{path} has rows that cannot be used")
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        with path.open(encoding=encoding) as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 JSON Lines.") from None


def _messages(record: Any, columns: tuple[str, str] | None) -> list[Message]:
    if not isinstance(record, dict):
        raise InputError("not a JSON object")
    if columns is None and "messages" in record:
        return _checked(record["messages"])
    for column in columns or _DEFAULT_COLUMNS:
        if column not in record:
            wanted = f"'{column}'" if columns else f"'messages' or '{column}'"
            hint = suggestion(column, record) or " See --prompt-column and --completion-column."
            raise InputError(f"no {wanted} among {list(record)}.{hint}")
    prompt, completion = (record[column] for column in columns or _DEFAULT_COLUMNS)
    context = [
        turn | {"weight": 0} if isinstance(turn, dict) and is_answer(turn) else turn
        for turn in _turns("user", prompt)
    ]
    return _checked([*context, *_turns("assistant", completion)])


def _turns(role: str, value: Any) -> list[Message]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _checked(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise InputError("'messages' is not a list of objects with a role and a content")
    for message in messages:
        role, content = message.get("role"), message.get("content")
        if role not in _ROLES:
            raise InputError(f"role {role!r} is not one of {', '.join(_ROLES)}")
        if not isinstance(content, str):
            raise InputError(f"the {role}'s text is {json.dumps(content)[:40]}, not a string")
        if _LONE_SURROGATE.search(content):
            raise InputError(f"the {role}'s text has half of a character, such as a cut emoji")
        if message.get("weight", 1) not in (0, 1):
            raise InputError(f"a turn's weight is {message['weight']!r}, and can be only 0 or 1")
        if is_answer(message) and not content.strip():
            raise InputError("an answer is empty")
    if not any(map(is_answer, messages[1:])):
        raise InputError("it has no assistant answer that follows a prompt")
    return messages
