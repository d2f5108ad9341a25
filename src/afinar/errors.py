"""The errors that afinar raises, and helpers that word them."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

_MOST_LISTED = 12


class AfinarError(Exception):
    """A failure whose message names the culprit, the cause and, where there is one, the remedy."""


class InputError(AfinarError, ValueError):
    """A file, an option or a combination of them that cannot be used."""


def refuse_any(problems: Sequence[str], heading: str, remedy: str = "") -> None:
    """Raise one error that lists the problems together, so that one run shows them all."""
    if not problems:
        return
    lines = [f"{heading}:", *(f"  {problem}" for problem in problems[:_MOST_LISTED])]
    if len(problems) > _MOST_LISTED:
        lines.append(f"  ... and {len(problems) - _MOST_LISTED} more")
    raise InputError("\n".join([*lines, remedy]).rstrip())


def suggestion(word: str, valid: Iterable[str]) -> str:
    """A sentence, with a leading space, naming the valid word nearest to `word`; or nothing."""
    nearest = difflib.get_close_matches(word, list(valid), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def choose(table: Mapping[str, T], name: str, kind: str) -> T:
    """The row of `table` that a user asked for by name."""
    if name not in table:
        raise InputError(
            f"Unknown {kind} '{name}'.{suggestion(name, table)} Choose from: {', '.join(table)}."
        )
    return table[name]


def install_hint(extra: str) -> str:
    return f'In afinar\'s source folder, run: pip install ".[{extra}]"'
