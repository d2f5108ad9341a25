"""A merge's weights and lambda, layer by layer."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.names import split_layer


@dataclass(frozen=True)
class Layers:
    """The rows of a table: the first for all tensors outside any layer, then one for each layer."""

    stacks: dict[str, range]
    """The layers' numbers, by the prefix of their names."""

    @staticmethod
    def of(names: Iterable[str]) -> "Layers":
        numbers = defaultdict(set)
        for stack, number, _ in filter(None, map(split_layer, names)):
            numbers[stack].add(number)
        # A filter matches any part of a name, so a prefix must come before those that it contains.
        ordered = sorted(numbers, key=lambda stack: (-len(stack), stack))
        return Layers({s: range(min(numbers[s]), max(numbers[s]) + 1) for s in ordered})

    @property
    def rows(self) -> list[tuple[str, int] | None]:
        return [None, *((stack, n) for stack, numbers in self.stacks.items() for n in numbers)]

    def row_of(self, name: str) -> int:
        part = split_layer(name)
        return self.rows.index(part and part[:2])

    def rules(self, column: Array) -> list[dict[str, Any]]:
        """One of the table's columns, as mergekit's filters with a value for each layer."""
        outside, *values = (float(f"{value:.4g}") for value in column)
        ends = np.cumsum([len(numbers) for numbers in self.stacks.values()])
        rules = [
            {"filter": stack, "value": values[end - len(numbers) : end]}
            for (stack, numbers), end in zip(self.stacks.items(), ends, strict=True)
        ]
        return [*rules, {"value": outside}]
