"""The names of classes: their order, and matching a file's to a model's."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

from afinar.errors import InputError, suggestion

_WHOLE_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.0+)?")  # not a code such as 007 or 1.10


def number_in(label: str) -> float | None:
    try:
        number = float(label)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Numbers by value, so that the label 10 is class 10, and then words."""

    def key(label: str) -> tuple[float, str]:
        number = number_in(label)
        return math.inf if number is None else number, label

    return tuple(sorted(labels, key=key))


def meaning(label: str) -> float | str:
    """What stays the same from "Spam." to "spam", and from "1" to "1.0"."""
    if _WHOLE_NUMBER.fullmatch(label):
        return float(label)
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def respellings(labels: Iterable[str]) -> list[tuple[str, str]]:
    """Pairs that would make two classes of one."""
    first: dict[float | str, str] = {}
    return [(a, b) for b in labels if (a := first.setdefault(meaning(b), b)) != b]


def is_index(label: str, names: Sequence[str]) -> bool:
    """A number stands for the class at that place only if no class has a number as its name."""
    named = all(number_in(name) is None for name in names)
    return named and meaning(label) in range(len(names))


def class_of(label: str, names: Sequence[str]) -> int:
    if label in names:
        return names.index(label)
    alike = [index for index, name in enumerate(names) if meaning(name) == meaning(label)]
    if len(alike) == 1:
        return alike[0]
    if is_index(label, names):
        return int(float(label))
    raise InputError(
        f"the label '{label}' is not one of the model's: {', '.join(names[:20])}."
        + suggestion(label, names)
    )
