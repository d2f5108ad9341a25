"""Which columns of a record hold what."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_uppercase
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
    "label": ("label", "kto_tag"),
    "chosen": ("chosen", "preferred_output", "chosen_response"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response"),
    "tools": ("tools", "functions"),
    "reasoning": ("reasoning_content", "thinking"),
    "choices": ("options",),
}
_PAIRS = (
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    *(
        (stem + first, stem + second)
        for stem in ("text", "sentence", "question")
        for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
    ),
)
"""The two texts that a classifier is to compare."""

PAIR = ("chosen", "rejected")

MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_OF_ANY_CONVERSATION = ("tools", "chat_template_kwargs", "enable_thinking", *MEDIA)

LETTERS = tuple(ascii_uppercase)
"""The names of columns that each hold one of a question's choices."""


@dataclass(frozen=True)
class Columns:
    """What is wanted of a file, and the columns, sheet and encoding that the user named."""

    task: Literal["generate", "classify", "predict"] = "generate"
    """Rows to predict for may come without labels."""
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    label: str | None = None
    sheet: str | None = None
    alternatives: tuple[str, ...] = ()
    """The columns of several answers to one prompt, such as a chosen and a rejected one."""
    pair: str | None = None
    encoding: str | None = None
    asks: bool = False
    """Whether rows are prompts to answer, so that they need no answer of their own."""
    verdicts: bool = False
    """Whether each answer is good or bad: by its label, or as one of a pair."""

    @property
    def are_written_again(self) -> bool:
        """With a model's outputs, and so with every column."""
        return self.asks or self.task == "predict"


class _MissingColumnError(InputError):
    """The names make no layout at all, so they may not be a header."""


@dataclass(frozen=True)
class _Header:
    names: tuple[str, ...]
    columns: Columns

    def find(self, *parts: str) -> dict[str, str]:
        found = {
            part: _column(part, self.names, getattr(self.columns, part, None)) for part in parts
        }
        return {part: name for part, name in found.items() if name is not None}

    def needs(self, *parts: str) -> dict[str, str]:
        found = self.find(*parts)
        for part in parts:
            if part not in found:
                flag = f"--{part}-column" if hasattr(self.columns, part) else "--objective"
                raise _missing(getattr(self.columns, part, None) or part, self.names, flag)
        return found

    def prompt(self) -> dict[str, str]:
        found = self.find("prompt")
        if plain(found.get("prompt", "")) != "prompt":  # a column of that name holds any input
            found |= self.find("input")
        return {"prompt": found["input"]} if found.keys() == {"input"} else found


@lru_cache(maxsize=64)
def find_layout(names: tuple[str, ...], columns: Columns) -> Layout:
    header = _Header(names, columns)
    if columns.task != "generate":
        labelled = columns.task == "classify" or columns.label
        return _texts(header) | (header.needs if labelled else header.find)("label")
    if columns.alternatives:
        if header.find("label") and not header.find(*columns.alternatives):
            raise InputError("these rows have one answer and a label. Use --objective kto")
        return header.needs(*columns.alternatives) | _before_alternatives(header)
    if len(preference := header.find(*PAIR)) == 2 and not columns.text:
        if (columns.asks or columns.verdicts) and not columns.completion:
            return preference | _before_alternatives(header)
        if not columns.completion:
            raise InputError(
                "these rows are preferences. Train on them with --objective dpo, or on the better "
                f"answers alone with --completion-column {preference['chosen']}"
            )
        if header.needs("completion")["completion"] == preference["chosen"]:
            return header.find("chosen") | _before_alternatives(header)
    layout = _to_write(header)
    if columns.verdicts:
        if "text" in layout:
            raise InputError("plain text has no answer to be good or bad. See --objective")
        layout |= header.needs("label")
    if "text" in layout:
        return layout
    further = header.find("reasoning", "label", *_OF_ANY_CONVERSATION)
    if "prompt" in layout:
        further |= header.find("choices") or _lettered(names)
    return layout | {part: name for part, name in further.items() if name not in layout.values()}


def _lettered(names: tuple[str, ...]) -> dict[str, str]:
    """The columns A, B and so on. In small letters, two alone are likelier to be something else."""
    by_letter = {name.strip().upper(): name for name in names}
    letters = list(itertools.takewhile(by_letter.__contains__, LETTERS))
    are_choices = len(letters) > 2 or {"A", "B"} <= {*names}
    return {letter: by_letter[letter] for letter in letters} if are_choices else {}


def _before_alternatives(header: _Header) -> dict[str, str]:
    """Alternatives that are whole conversations need no prompt."""
    asked = header.needs("prompt") if header.columns.prompt else header.prompt()
    further = header.find("system", "history", *_OF_ANY_CONVERSATION)
    return (asked or header.find("messages")) | further


def _texts(header: _Header) -> dict[str, str]:
    """The text to classify, and the second one of a pair."""
    if header.columns.pair:
        return header.needs("text", "pair")
    by_name = {plain(name): name for name in header.names}
    for first, second in ((plain(first), plain(second)) for first, second in _PAIRS):
        if first in by_name and second in by_name and plain(header.columns.text or first) == first:
            return {"text": by_name[first], "pair": by_name[second]}
    return header.needs("text")


def _to_write(header: _Header) -> dict[str, str]:
    """A text, a conversation, or a prompt and its answer."""
    columns = header.columns
    if columns.text:
        return header.needs("text")
    if columns.asks and columns.prompt and not columns.completion:
        return header.find("completion") | header.needs("prompt")
    if columns.prompt or columns.completion:
        return header.needs("prompt", "completion")
    if header.find("messages"):
        return header.find("messages", "system")
    pair = header.prompt() | header.find("completion")
    if "prompt" in pair and ("completion" in pair or columns.asks):
        return pair | header.find("system", "history")
    if not pair and header.find("text"):
        return header.find("text")
    wanted = "completion" if "prompt" in pair else "prompt"
    flags = "--prompt-column and --completion-column, or --text-column"
    raise _missing(wanted, header.names, flags)


def main_columns(layout: Layout) -> list[str]:
    """Those that make a row, and do not only say more about a conversation."""
    further = (
        ()
        if "text" in layout
        else (*_OF_ANY_CONVERSATION, "reasoning", "label", "choices", *LETTERS)
    )
    return [name for part, name in layout.items() if part not in further]


def parts_found(names: Iterable[str], columns: Columns) -> int:
    """How many parts of a row these names would make. Ambiguous ones count as two."""
    try:
        return len(main_columns(find_layout(tuple(names), columns)))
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
