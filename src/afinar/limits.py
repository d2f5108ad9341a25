"""How large a file's structure may be. Each limit is far above anything real: see docs/limits.md.

They keep a small file from taking unbounded memory or time, so each is checked before the work.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from afinar.errors import InputError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def check(self, found: int, what: object) -> None:
        if found > self.most:
            raise self.refusal(what)

    def refusal(self, what: object) -> InputError:
        return InputError(
            f"{what} is past afinar's limit of {self.most:,} {self.unit}, and is probably corrupt."
        )


HEADER = Limit(2**27, "bytes for a header or a side file")
TENSORS = Limit(1_000_000, "tensors")
LAYERS = Limit(2_000, "layers")
AXES = Limit(32, "axes")
VALUES = Limit(5_000_000, "values in a header")
NESTING = Limit(100, "levels of nesting")
YAML = Limit(2**20, "bytes of YAML, with its aliases written out")

_EXPANSION, _ALWAYS_ALLOWED = 200, 2**28
_ALWAYS_ALLOWED_CELLS = 2**23


def expansion(stored_bytes: int) -> Limit:
    """For what compression, or a stride of zero, makes of a file."""
    most = max(_EXPANSION * stored_bytes, _ALWAYS_ALLOWED)
    return Limit(most, f"bytes unpacked from {stored_bytes:,}")


def sheet(filled_cells: int) -> Limit:
    """For the rows times the columns that hold anything, all of which are laid out in memory."""
    most = max(_EXPANSION * filled_cells, _ALWAYS_ALLOWED_CELLS)
    return Limit(most, f"cells laid out for {filled_cells:,} that are filled")


def check_shape(shape: Sequence[int], what: object) -> None:
    """Call it before multiplying a shape out."""
    AXES.check(len(shape), what)
    if not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise InputError(f"{what} is corrupt: its shape is not a list of lengths.")


def check_tensors(tensors: Iterable[Any], stored_bytes: int, what: object) -> None:
    """Refuse tensors that are far more than their files hold.

    An empty axis counts as one, since arrays are still laid out along the others.
    """
    sizes = [math.prod(filter(None, t.shape)) * t.dtype.itemsize for t in tensors]
    TENSORS.check(len(sizes), what)
    expansion(stored_bytes).check(sum(sizes), what)


def check_nesting(document: object, what: object) -> None:
    """For parsed JSON, so that code which recurses through it need not care."""
    level, depth = [document], 0
    while level := [node for node in level if type(node) in (dict, list)]:
        NESTING.check(depth := depth + 1, what)
        level = [child for node in level for child in _children(node)]


def _children(node: Any) -> Any:
    return node.values() if isinstance(node, dict) else node


def check_unfolded(
    root: Any, parts: Callable[[Any], tuple[int, Iterable[Any]]], limit: Limit, what: object
) -> None:
    """Refuse a graph that would be too large as a tree, with each shared node written out.

    `parts` gives a node's own size and its children. Each node is visited once.
    """
    known: dict[int, tuple[int, int]] = {}

    def measure(node: Any, depth: int) -> tuple[int, int]:
        """The size and the height of the tree under a node."""
        NESTING.check(depth, what)
        if id(node) not in known:
            size, children = parts(node)
            below = [measure(child, depth + 1) for child in children]
            height = max((height + 1 for _, height in below), default=0)
            known[id(node)] = size + sum(size for size, _ in below), height
        return known[id(node)]

    size, height = measure(root, 0)
    NESTING.check(height, what)
    limit.check(size, what)
