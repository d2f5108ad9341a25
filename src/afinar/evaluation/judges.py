"""Judging one answer. Each function takes what a user's own would, and gives 1 or 0."""

import json
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

from afinar.errors import InputError
from afinar.evaluation.tool_calls import calls_in, same_calls, same_json
from afinar.wording import brief

_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*\.?\d+)")
_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)
_WORD = re.compile(r"[\u2e80-\u9fff$€£]|[^\s\u2e80-\u9fff$€£]+")  # Chinese has no spaces


def match(completion: str, expected: str, **_: Any) -> bool:
    return _words(_answer(completion)) == _words(_answer(expected))


def contains(completion: str, expected: str, **_: Any) -> bool:
    """As whole words, so that 17 does not contain 7."""
    part, whole = (" ".join(["", *_words(_answer(text)), ""]) for text in (expected, completion))
    return part in whole


def number(completion: str, expected: str, **_: Any) -> bool:
    if (wanted := _last_number(expected)) is None:
        raise InputError(f"the expected answer has no number: {brief(expected)}")
    return _last_number(completion) == wanted


def same_choice(completion: str, expected: str, **_: Any) -> bool:
    return completion == expected


def valid_json(completion: str, expected: str, **_: Any) -> bool:
    """The whole answer, or one fenced block that is the whole answer."""
    try:
        wanted = _json(expected)
    except (ValueError, RecursionError):
        raise InputError(f"the expected answer is not JSON: {brief(expected)}") from None
    with suppress(ValueError, RecursionError):
        return same_json(_json(completion), wanted)
    return False


def tool_call(completion: str, expected: str, **_: Any) -> bool:
    """The same calls, in any order. Where none is expected, none may be made."""
    return same_calls(calls_in(_answer(completion)), calls_in(_answer(expected)))


def _answer(text: str) -> str:
    """Without its reasoning. An answer that is cut off while it reasons has given none."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def _words(text: str) -> list[str]:
    """Without case, or punctuation outside a number. Text that is only punctuation keeps it."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")

    def spaced(match: re.Match[str]) -> str:
        return (
            " " if unicodedata.category(match[0]).startswith("P") and match[0] != "#" else match[0]
        )

    bare = re.sub(r"(?!(?<=\d)[.,]\d|(?<!\w)-\d)[^\w\s]", spaced, text)
    return _WORD.findall(bare) or text.split()


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(unicodedata.normalize("NFKC", _answer(text)).replace("\u2212", "-"))
    return Decimal(re.sub("[,$]", "", found[-1])) if found else None


def _json(text: str) -> Any:
    fenced = _FENCE.fullmatch(text := _answer(text))
    return json.loads(fenced[1] if fenced else text, parse_constant=int)  # JSON has no NaN
