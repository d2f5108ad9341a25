"""Tables with a row for each program of an attention kernel. Every layer asks for the same."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from afinar.kernels.devices import send
from afinar.kernels.segments import Segments

_MOST_READERS = 1024
"""All tokens read a prefix. In one program that would outlast the rest of the kernel."""


@functools.lru_cache(2)
def query_blocks(segments: Segments, size: int, device: torch.device) -> Tensor:
    """A range of queries, the key that is the first one's own, and three ranges of keys."""
    rows = [
        (first, stop, first, 0, each.prefix, each.stem, each.stem_stop, each.start, stop)
        for each in segments
        for first, stop in _pieces(each.start, each.stop, size)
    ]
    return _table(rows, device)


@functools.lru_cache(2)
def key_blocks(segments: Segments, size: int, device: torch.device) -> Tensor:
    """A range of keys, and a range of the queries that read it."""
    readers: dict[int, list[list[int]]] = defaultdict(list)  # by a segment's start
    for each in segments:
        for seen in (part for part in each.seen if part.stop > part.start):
            ranges = readers[seen.start]
            if ranges and ranges[-1][1] == each.start:
                ranges[-1][1] = each.stop
            else:
                ranges.append([each.start, each.stop])
    rows = [
        (first, stop, *queries)
        for each in segments
        for first, stop in _pieces(each.start, each.stop, size)
        for low, high in readers[each.start]
        for queries in _pieces(max(low, first), high, _MOST_READERS)
    ]
    return _table(rows, device)


@functools.lru_cache(4)
def cached_blocks(
    spans: tuple[tuple[int, int, int], ...],
    heads: int,
    length: int,
    window: int,
    size: int,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """`query_blocks` for a cache of [rows, heads, length] as one axis, on which a key is named
    by its first head's place. Also the places of all heads of the new tokens."""
    rows, places, token = [], list[int](), 0
    for row, position, count in spans:
        origin = row * heads * length
        own = origin + position
        for first, stop in _pieces(0, count, size):
            keys = max(origin, own + first - window + 1), own + stop
            rows.append((token + first, token + stop, own + first, 0, 0, 0, 0, *keys))
        places += range(own, own + count)
        token += count
    of_heads = torch.tensor(places)[:, None] + length * torch.arange(heads)
    return _table(rows, device), send(of_heads.ravel(), device)


def _pieces(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + size, stop)) for first in range(start, stop, size))


def _table(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return send(torch.tensor(rows, dtype=torch.int32), device)
