"""The tool calls in an answer, in the forms that chat templates teach."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_FUNCTION = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)  # Qwen 3.5
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_KEYED = re.compile(r"<tool_call>\s*([\w.-]+)\s*((?:<arg_key>.*?)?)</tool_call>", re.DOTALL)  # GLM
_KEY = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_GEMMA = re.compile(r"<\|tool_call>call:([\w.-]+)(\{.*?\})<tool_call\|>", re.DOTALL)
_NAME_BEFORE_ARGUMENTS = re.compile(
    r"(?:\[TOOL_CALLS\]|functions\.|function<.tool.sep.>|<.tool.call.begin.>(?!function<))"
    r"([\w.-]+)[^{]{0,200}$"
)  # Mistral; gpt-oss and Kimi; DeepSeek
_PYTHON = re.compile(r"\[\s*[\w.]+\(.*\)\s*\]", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    is_typed: bool = True
    """Whether the form tells a string from a number. If not, each value is its text."""


def calls_in(text: str) -> list[Call]:
    tagged = [
        Call(name, dict(pair.findall(body)), is_typed=False)
        for form, pair in ((_FUNCTION, _PARAMETER), (_KEYED, _KEY))
        for name, body in form.findall(text)
    ]
    return tagged or list(_in_json(_GEMMA.sub(_gemma_as_json, text))) or _in_python(text)


def same_calls(made: Sequence[Call], expected: Sequence[Call]) -> bool:
    left = list(made)
    for wanted in expected:
        if (found := next((call for call in left if _is(call, wanted)), None)) is None:
            return False
        left.remove(found)
    return not left


def same_json(first: Any, second: Any) -> bool:
    """1 is 1.0, but it is not true, as it is in Python."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_json, first, second))
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def _is(call: Call, wanted: Call) -> bool:
    arguments = call.arguments
    if not call.is_typed:
        texts = {key for key, value in wanted.arguments.items() if isinstance(value, str)}
        arguments = {k: v if k in texts else _literal(v) for k, v in arguments.items()}
    return call.name == wanted.name and same_json(arguments, wanted.arguments)


def _in_json(text: str) -> Iterator[Call]:
    decoder, done = json.JSONDecoder(), 0
    for start in (match.start() for match in re.finditer(r'\{\s*["}]', text)):
        if start < done:
            continue
        with suppress(ValueError, RecursionError):
            value, end = decoder.raw_decode(text, start)
            before, done = text[done:start], end
            if named := _NAME_BEFORE_ARGUMENTS.search(before):
                yield Call(named[1], value)
                continue
            value = value["function"] if isinstance(value.get("function"), dict) else value
            given = value.get("arguments", value.get("parameters"))
            given = json.loads(given) if isinstance(given, str) else given
            if isinstance(value.get("name"), str) and isinstance(given, dict):
                yield Call(value["name"], given)


def _gemma_as_json(match: re.Match[str]) -> str:
    """Its keys are bare, and its strings lie between two tokens."""
    parts = match[2].split('<|"|>')
    parts[0::2] = [re.sub(r"([{,]\s*)([\w.-]+):", r'\1"\2":', part) for part in parts[0::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return f'{{"name": "{match[1]}", "arguments": {"".join(parts)}}}'


def _in_python(text: str) -> list[Call]:
    """`[f(a=1), g()]`. It is parsed, and never run."""
    with suppress(SyntaxError, ValueError, AttributeError, RecursionError):
        listed: Any = ast.parse(
            found[0] if (found := _PYTHON.search(text)) else "", mode="eval"
        ).body
        return [
            Call(ast.unparse(call.func), {k.arg: ast.literal_eval(k.value) for k in call.keywords})
            for call in listed.elts
            if not call.args
        ]
    return []


def _literal(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError):
            return read(text)
    return text
