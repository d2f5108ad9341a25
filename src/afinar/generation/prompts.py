"""Prompts that are given one by one, as rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from afinar.data.contents import Row, make_row
from afinar.data.layouts import Columns
from afinar.errors import InputError

Prompt = str | Sequence[Mapping[str, Any]]
"""What the user says, or a conversation."""


def is_one(prompts: Any) -> bool:
    return isinstance(prompts, str) or (bool(prompts) and isinstance(prompts[0], Mapping))


def row_of(prompt: Prompt, place: str = "") -> Row:
    """A conversation is answered from its end, even if the assistant spoke last."""
    unanswered = {"role": "assistant", "content": ""}
    if isinstance(prompt, str):
        return Row([{"role": "user", "content": prompt}, unanswered], place)
    try:
        return make_row({"messages": [*prompt, unanswered]}, Columns(asks=True), place)
    except InputError as error:
        raise InputError(f"{place or 'The prompt'}: {error}") from None


def with_system(row: Row, system: str | None) -> Row:
    if system is None:
        return row
    if row.messages[0]["role"] in ("system", "developer"):
        raise InputError(f"{row.place or 'The prompt'} has a system message, and --system another.")
    messages = [{"role": "system", "content": system}, *row.messages]
    return replace(row, messages=messages, alternatives=())


def last_asked(row: Row) -> str:
    return str(row.messages[-2]["content"])
