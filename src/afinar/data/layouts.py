"""Which columns of a record hold what."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from afinar.errors import InputError, suggestion

Kind = Literal["chat", "text", "classify"]

Layout = Mapping[str, str]
"""From a part of a row, such as its prompt, to the column that holds it."""

_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction"),
    "completion": ("completion", "answer", "output", "response"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "text": ("text", "sentence"),
    "label": ("label",),
}


@dataclass(frozen=True)
class Columns:
    """What is wanted of a file, and the columns and sheet that the user named."""

    task: Literal["generate", "classify", "predict"] = "generate"
    """Rows to predict for may come without labels."""
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    label: str | None = None
    sheet: str | None = None
    alternatives: tuple[str, ...] = ()
    """The columns of several answers to one prompt, such as a chosen and a rejected one."""


class _MissingColumnError(InputError):
    """The names make no layout at all, so they may not be a header."""


@lru_cache(maxsize=64)
def find_layout(names: tuple[str, ...], columns: Columns) -> Layout:
    def find(*parts: str) -> dict[str, str]:
        found = {part: _column(part, names, getattr(columns, part, None)) for part in parts}
        return {part: name for part, name in found.items() if name is not None}

    def needs(*parts: str) -> dict[str, str]:
        found = find(*parts)
        for part in parts:
            if part not in found:
                flag = f"--{part}-column" if hasattr(columns, part) else "--objective"
                raise _missing(getattr(columns, part, None) or part, names, flag)
        return found

    def prompt() -> dict[str, str]:
        found = find("prompt")
        if plain(found.get("prompt", "")) != "prompt":  # a column of that name holds any input
            found |= find("input")
        return {"prompt": found["input"]} if found.keys() == {"input"} else found

    if columns.alternatives:  # which may be whole conversations, and then need no prompt
        asked = needs("prompt") if columns.prompt else prompt() or find("messages")
        return needs(*columns.alternatives) | asked | find("system", "history")
    if columns.task != "generate":
        labelled = columns.task == "classify" or columns.label
        return needs("text", "label") if labelled else needs("text") | find("label")
    if columns.text:
        return needs("text")
    if columns.prompt or columns.completion:
        return needs("prompt", "completion")
    if find("messages"):
        return find("messages", "system")
    pair = prompt() | find("completion")
    if "prompt" in pair and "completion" in pair:
        return pair | find("system", "history")
    if not pair and find("text"):
        return find("text")
    wanted = "completion" if "prompt" in pair else "prompt"
    raise _missing(wanted, names, "--prompt-column and --completion-column, or --text-column")


def parts_found(names: Iterable[str], columns: Columns) -> int:
    """How many parts of a row these names would make. Ambiguous ones count as two."""
    try:
        return len(find_layout(tuple(names), columns))
    except _MissingColumnError:
        return 0
    except InputError:
        return 2


def plain(name: str) -> str:
    """A name without the differences that people do not see."""
    return " ".join(name.replace("_", " ").split()).casefold()


def _column(part: str, names: tuple[str, ...], named: str | None) -> str | None:
    """The one column for a part. Its own name wins over the other usual ones."""
    if named and names.count(named) == 1:
        return named
    for wanted in [(named,)] if named else [(part,), _USUAL_NAMES.get(part, ())]:
        found = [name for name in names if plain(name) in map(plain, wanted)]
        if len(found) > 1:
            choice = len(set(found)) > 1 and hasattr(Columns, part)
            remedy = f"Choose one with --{part}-column" if choice else "Rename all but one"
            raise InputError(f"each of the columns {found} could be the {part}. {remedy}")
        if found:
            return found[0]
    return None


def _missing(wanted: str, names: tuple[str, ...], flags: str) -> _MissingColumnError:
    typed = [" ".join(name.split()) for name in names if name]  # as they would be in a flag
    shown = [name[:30] for name in typed[:12]]
    return _MissingColumnError(
        f"no '{wanted}' among the columns {shown}.{suggestion(wanted, typed)} See {flags}"
    )
