"""Finding a tensor's k largest magnitudes exactly, in two streaming passes and with no sort.

Magnitudes order as their float32 bits do. The first pass counts entries by their upper bits,
which locates the one bucket that holds the k-th largest. The second looks inside that bucket.
Among equal magnitudes the earlier entry ranks higher. Float64 is ranked at float32 precision.
"""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from afinar.checkpoint.dtypes import Array, bits_of, float_of
from afinar.checkpoint.jit import inline, kernel
from afinar.checkpoint.tensor import Tensor

_BUCKETS = 1 << 15
_RUN = 32
_BITS = (1 << np.arange(_RUN)).astype(np.uint32)


@dataclass(frozen=True)
class Cut:
    """The place in the ranking just below the k largest entries."""

    bits: int
    """The magnitude of the k-th largest."""
    end: int
    """Entries of exactly that magnitude are among the k if their flat index is below this."""

    @property
    def magnitude(self) -> float:
        return float(float_of(self.bits))


NOTHING = Cut(0x7FFFFFFF, 0)


def find_cuts(tensor: Tensor, counts: Sequence[int]) -> list[Cut]:
    """A cut for each count, from the same two passes. `tensor.read` must give floats."""
    if not any(counts):
        return [NOTHING] * len(counts)
    by_thread: dict[int, Array] = defaultdict(lambda: np.zeros(_BUCKETS, np.int64))

    def count(rows: slice) -> None:
        _count_buckets(tensor.read(rows).ravel(), by_thread[threading.get_ident()])

    tensor.map_tiles(count)
    histogram = functools.reduce(np.add, by_thread.values())
    places = {k: _locate(histogram, k) for k in counts if k}

    def look_inside(rows: slice) -> list[tuple[Array, Array]]:
        values = tensor.read(rows).ravel()
        return [_collect(values, bucket) for bucket, _ in places.values()]

    by_cut = dict(zip(places, zip(*tensor.map_tiles(look_inside), strict=True), strict=True))
    return [_finish(tensor, *places[k], by_cut[k]) if k else NOTHING for k in counts]


def _locate(histogram: Array, rank: int) -> tuple[int, int]:
    """The bin of the rank-th largest entry, and that entry's rank within the bin."""
    filled = np.flatnonzero(histogram > 0)[::-1]
    reached = np.cumsum(histogram[filled])
    place = int(np.searchsorted(reached, rank))
    return int(filled[place]), int(rank - reached[place] + histogram[filled[place]])


def _finish(tensor: Tensor, bucket: int, rank: int, by_tile: Sequence[tuple[Array, Array]]) -> Cut:
    lows, counts = (np.concatenate(column) for column in zip(*by_tile, strict=True))
    low, ties = _locate(np.bincount(lows, counts), rank)
    bits = bucket << 16 | low
    for rows, (lows, counts) in zip(tensor.tiles(), by_tile, strict=True):
        here = int(counts[lows == low].sum())
        if ties <= here:
            last = _find_nth(tensor.read(rows).ravel(), bits, ties)
            return Cut(bits, rows.start * tensor.width + last + 1)
        ties -= here
    raise AssertionError("the two passes disagree")


def keep_between(values: Array, first_index: int, upper: Cut, lower: Cut) -> Array:
    """`values`, zero but for the entries that rank below `upper` and above `lower`."""
    kept = np.empty_like(values)
    flat, out = values.ravel(), kept.ravel()
    upper_end, lower_end = (min(max(c.end - first_index, 0), flat.size) for c in (upper, lower))
    # Between two ends, whether a tie survives is the same for every entry.
    edges = sorted({0, upper_end, lower_end, flat.size})
    for start, stop in itertools.pairwise(edges):
        least = lower.bits + (start >= lower_end)
        beyond = upper.bits + (start >= upper_end)
        _keep_range(flat[start:stop], np.uint32(least), np.uint32(beyond), out[start:stop])
    return kept


@inline
def _magnitude_bits(value: float) -> np.uint32:
    return np.uint32(bits_of(value) & 0x7FFFFFFF)


@kernel
def _count_buckets(values: Array, histogram: Array) -> None:
    for i in range(values.size):
        histogram[_magnitude_bits(values[i]) >> 16] += 1


@kernel
def _collect(values: Array, bucket: int) -> tuple[Array, Array]:
    """The distinct lower bits of the bucket's entries, and how many entries have each."""
    found, tally = np.empty(1 << 16, np.uint16), np.zeros(1 << 16, np.uint32)
    total, wanted = 0, np.uint32(bucket)
    for start in range(0, values.size, _RUN):
        run, hits = values[start:], np.uint32(0)  # a bit for each entry, set with vector compares
        for i in range(min(_RUN, run.size)):
            is_hit = np.uint32(_magnitude_bits(run[i]) >> 16) == wanted
            hits |= _BITS[i] if is_hit else np.uint32(0)
        while hits:
            others = np.uint32(hits & (hits - 1))
            lowest = (bits_of(hits ^ others) >> 23) - 127  # that bit's place is its exponent
            low = np.uint16(_magnitude_bits(run[lowest]))
            if not tally[low]:
                found[total], total = low, total + 1
            tally[low] += 1
            hits = others
    return found[:total].copy(), tally[found[:total]]


@kernel
def _find_nth(values: Array, bits: int, nth: int) -> int:
    start = 0
    for run in (1024, 1):  # counting a long run vectorises, and stopping at an entry does not
        while start < values.size:
            part, here = values[start : start + run], np.int32(0)
            for i in range(part.size):
                here = np.int32(here + (_magnitude_bits(part[i]) == np.uint32(bits)))
            if here >= nth:
                break
            start, nth = start + run, nth - int(here)
    return start


@kernel
def _keep_range(values: Array, least: np.uint32, beyond: np.uint32, out: Array) -> None:
    for i in range(values.size):
        bits = _magnitude_bits(values[i])
        out[i] = values[i] if (bits >= least) & (bits < beyond) else np.float32(0)
