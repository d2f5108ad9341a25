"""The names of classes: their order, and matching a file's to a model's."""

import math
from collections.abc import Iterable, Sequence

from afinar.errors import InputError, suggestion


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


def class_of(label: str, names: Sequence[str]) -> int:
    """The class with that name, in any letter case; or, if no name is a number, with that index."""
    if label in names:
        return names.index(label)
    number, numbers = number_in(label), [number_in(name) for name in names]
    alike = [
        index
        for index, name in enumerate(names)
        if name.casefold() == label.casefold() or (number is not None and number == numbers[index])
    ]
    if len(alike) == 1:
        return alike[0]
    if number in range(len(names)) and set(numbers) == {None}:
        return int(number)
    raise InputError(
        f"the label '{label}' is not one of the model's: {', '.join(names[:20])}."
        + suggestion(label, names)
    )
