"""The turns and tools of a conversation, from OpenAI's or ShareGPT's form to that of transformers.

A turn has a `role` and a `content`, which is a string. An assistant's may also have
`reasoning_content`, `tool_calls` whose arguments are objects, and a `weight` of 0.
"""

import json
from collections.abc import Mapping
from typing import Any

from afinar import limits
from afinar.data.layouts import MEDIA, plain
from afinar.data.values import as_json, as_text, as_truth, filled, is_blank, parsed, shown
from afinar.errors import InputError

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING = "reasoning_content"

_CALL = "function call"
"""ShareGPT gives a call a turn of its own."""
_ROLE_OF = {role: role for role in ROLES} | {
    "human": "user",
    **dict.fromkeys(("gpt", "model"), "assistant"),
    **dict.fromkeys((_CALL, "tool call"), _CALL),
    **dict.fromkeys(("observation", "function", "ipython", "tool response"), "tool"),
}
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
_TRAINED_IF = dict.fromkeys(("weight", "train", "training", "loss", "loss_mask"), True) | {
    "masked": False
}


def is_answer(message: Message) -> bool:
    """An assistant's turn with a `weight` of 0 is only context."""
    return message.get("role") == "assistant" and message.get("weight") != 0


def read_turns(value: Any) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise InputError("the conversation is not a list of objects with a role and a content")
    turns: list[Message] = []
    for turn in map(_turn, value):
        if turn["role"] != _CALL:
            turns.append(turn)
        elif turns and turns[-1]["role"] == "assistant" and is_answer(turns[-1]) == _trained(turn):
            # A model that ended its turn between the two would never make the call.
            turns[-1]["tool_calls"] = [*turns[-1].get("tool_calls", ()), *turn["tool_calls"]]
        else:
            turns.append(turn | {"role": "assistant"})
    return turns


def read_tools(value: Any) -> list[dict[str, Any]]:
    """JSON schemas. Those of ShareGPT and of OpenAI's older API lack the wrapper."""
    tools = [as_json(tool, dict, "a tool") for tool in as_json(value, list, "the tools")]
    return [_wrapped(tool) if "name" in tool else tool for tool in tools]


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {k: v for k, v in function.items() if k != "type"}}


def _turn(given: Mapping[str, Any]) -> Message:
    turn = {str(key).strip().lower(): value for key, value in given.items() if value is not None}
    name = turn.pop("role", None) or turn.pop("from", None)
    if not (role := _ROLE_OF.get(plain(str(name)))):
        known = ", ".join(role.replace(" ", "_") for role in _ROLE_OF)
        raise InputError(f"role {name!r} is not one of {known}")
    if media := [key for key in MEDIA if turn.get(key)]:
        raise InputError(f"a turn has {media[0]}, and afinar reads only text")
    content = turn.pop("content" if "content" in turn else "value", None)
    if role == _CALL:
        content, turn["tool_calls"] = "", content
    if calls := _calls(turn.pop("tool_calls", None) or turn.pop("function_call", None)):
        content = "" if content is None else content
    elif role == _CALL:
        raise InputError(f"a {name} turn has no call")
    thoughts = [turn.pop(key) for key in _REASONING_KEYS if key in turn]
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(as_json(content, type(content), "a result"), ensure_ascii=False)
    elif isinstance(content, list):
        content, thought = _from_parts(content)
        thoughts.append(thought)
    message: Message = {"role": role, "content": as_text(content, f"the {role}'s text")}
    if reasoning := next((each for each in thoughts if not is_blank(each)), None):
        message[REASONING] = as_text(reasoning, "the reasoning")
    if calls:
        message["tool_calls"] = calls
    if not _trained(turn):
        message["weight"] = 0
    limits.check_nesting(turn, "a turn")  # its other keys are for the template
    return message | {key: value for key, value in turn.items() if key not in _TRAINED_IF}


def _trained(turn: Mapping[str, Any]) -> bool:
    flags = {key: as_truth(turn[key]) for key in _TRAINED_IF if key in turn}
    for key, flag in flags.items():
        if flag is None:
            raise InputError(f"a turn's {key} is {shown(turn[key])}, and can be only 0 or 1")
    return all(flag == _TRAINED_IF[key] for key, flag in flags.items())


def _are_parts(content: Any) -> bool:
    return bool(content) and all(isinstance(p, dict) and p.get("type") == "text" for p in content)


def _from_parts(parts: list[Any]) -> tuple[str, str]:
    """The text of a content that is a list, and any reasoning."""
    texts: dict[bool, list[str]] = {False: [], True: []}
    for part in parts:
        kind = part.get("type") or "text" if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text", *_REASONING_KEYS):
            raise InputError(f"a turn has a part that is not text: {shown(kind or part)}")
        given = (part.get(key) for key in (kind, "text", "value", "content"))
        text = next((each for each in given if each is not None), None)
        texts[kind in _REASONING_KEYS].append(as_text(text, "the text of a part"))
    return "".join(texts[False]), "".join(texts[True])


def _calls(value: Any) -> list[dict[str, Any]]:
    """One call, or a list of parallel ones."""
    given = parsed(value)
    return [*map(_call, as_json([given] if isinstance(given, dict) else given, list, "the calls"))]


def _call(value: Any) -> dict[str, Any]:
    call = as_json(value, dict, "a call")
    function = as_json(call.get("function") or call, dict, "a call's function")
    name = filled(function.get("name"), "a call's name")
    given = function.get("arguments", function.get("parameters"))
    function = {"name": name, "arguments": as_json(given, dict, f"the arguments of {name}")}
    if "function" in call:  # in the file's own order, for a template that prints it whole
        return {key: function if key == "function" else each for key, each in call.items()}
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": function}
