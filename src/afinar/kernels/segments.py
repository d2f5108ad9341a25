"""Which tokens of a pack see which."""

import functools
import itertools
from typing import NamedTuple


class Segment(NamedTuple):
    """The tokens [start, stop). They see [0, prefix), then [stem, stem_stop), then their own."""

    prefix: int
    stem: int
    stem_stop: int
    start: int
    stop: int

    @property
    def before(self) -> int:
        """How many tokens its first one follows."""
        return self.prefix + self.stem_stop - self.stem

    @property
    def seen(self) -> tuple[slice, slice, slice]:
        return slice(0, self.prefix), slice(self.stem, self.stem_stop), slice(self.start, self.stop)


Segments = tuple[Segment, ...]


@functools.lru_cache(1)  # every layer asks for the same
def segments_of(bounds: tuple[int, ...], parents: tuple[int | None, ...] = ()) -> Segments:
    """The prefix and the rows of `packed_attention`, without those that are empty."""
    rows = list(itertools.pairwise(bounds))
    stems = [(0, 0) if parent is None else rows[parent] for parent in parents or [None] * len(rows)]
    found = [Segment(bounds[0], *stem, *row) for stem, row in zip(stems, rows, strict=True)]
    return tuple(
        each for each in (Segment(0, 0, 0, 0, bounds[0]), *found) if each.stop > each.start
    )
