"""The errors that afinar raises, and helpers that word them."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from afinar.wording import shortened

T = TypeVar("T")

_MOST_LISTED = 12
_LONGEST_LINE, _MOST_LINES = 1200, 60
"""Only a message that repeats some huge input has more."""
_SHORTEST_TOKEN = 8
_SECRETS = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}"  # a token of the hub's
    r"|(?<=\w\w:/)(/?)[^/\s]+(?=@)"  # a URL's user and password, even after a Path ate one /
    r"|(?<=[?&])([\w-]*(?:token|signature|credential|key)[\w-]*=)[^&\s'\"]+",
    re.IGNORECASE,
)


class AfinarError(Exception):
    """A failure whose message names the culprit, the cause and, where there is one, the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(_within_bounds(without_secrets(message)))


class InputError(AfinarError, ValueError):
    """A file, an option or a combination of them that cannot be used."""


class OptionError(InputError):
    """Options that are unknown, missing or out of range. Each front end words the names itself."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        self.problems = problems
        super().__init__("\n".join(self.lines(str)))

    def lines(self, spell: Callable[[str], str]) -> list[str]:
        return [f"{spell(name)}: {text}" if name else text for name, text in self.problems.items()]


class DivergenceError(AfinarError):
    """A loss or a gradient is not finite."""


def _within_bounds(message: str) -> str:
    lines = message.split("\n")
    if len(lines) > _MOST_LINES:
        lines[4:-4] = [f"  ... {len(lines) - 8:,} more lines"]
    return "\n".join(shortened(line, _LONGEST_LINE) for line in lines)


def without_secrets(text: str, token: str | None = None) -> str:
    """Messages end up in logs and in bug reports."""
    for secret in (token, os.environ.get("HF_TOKEN", "").strip()):
        if secret and len(secret) >= _SHORTEST_TOKEN:
            text = text.replace(secret, "***")
    return _SECRETS.sub(r"\1\2***", text)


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
    return f'In a clone of afinar, run: pip install ".[{extra}]"'
