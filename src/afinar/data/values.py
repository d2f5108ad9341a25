"""Checking the values of a record, which may be anything that JSON or a table can hold."""

import json
import re
from typing import Any

from afinar import limits
from afinar.errors import InputError

_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")
_TRUTHS = dict.fromkeys(("true", "on", "1", "1.0"), True) | dict.fromkeys(
    ("false", "off", "0", "0.0"), False
)


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def as_text(value: Any, what: str) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float) and value == value:
        return str(value)
    if not isinstance(value, str):
        raise InputError(f"{what} is {shown(value)}, not a string")
    if not value.isascii() and _LONE_SURROGATE.search(value):
        raise InputError(f"{what} has half of a character, such as a cut emoji")
    return value


def filled(value: Any, what: str) -> str:
    if is_blank(value):
        raise InputError(f"{what} is empty")
    return as_text(value, what)


def as_truth(value: Any) -> bool | None:
    """A spreadsheet writes TRUE, pandas True or 1.0, and JSON true. None if it is none of these."""
    return _TRUTHS.get(str(value).strip().lower())


def parsed(value: Any) -> Any:
    """A table's cell can hold a list or an object only as JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_json(value: Any, kind: type, what: str) -> Any:
    """A list or an object, perhaps written as JSON, that a template can print. Blank is empty."""
    if is_blank(value) or (found := parsed(value)) is None:
        return kind()
    if not isinstance(found, kind):
        name = "list" if kind is list else "object"
        raise InputError(f"{what} should be a JSON {name}, not {shown(value)}")
    try:
        as_text(json.dumps(found, ensure_ascii=False), what)
    except (TypeError, RecursionError) as error:
        raise InputError(f"{what} cannot be written as JSON: {error}") from None
    limits.check_nesting(found, what)
    return found


def shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:40]
