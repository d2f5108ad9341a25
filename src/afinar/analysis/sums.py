"""Float64 sums over the values of one, two or three tensors, in a single streaming pass.

Values are taken as they would be stored, so a lazy model compares equal to its own output. A NaN
or an infinity is a finding here and not an error: it is counted, and left out of the sums.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from afinar import progress
from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.dtypes import FLOAT32, FLOAT64, widen
from afinar.checkpoint.jit import summing_kernel
from afinar.checkpoint.scheduler import parallel_map

R = TypeVar("R")


class Spread(NamedTuple):
    """Of one tensor's finite values."""

    finite: int
    total: float
    squared_deviations: float
    least: float
    greatest: float
    zeros: int
    nans: int
    infinities: int


class Gap(NamedTuple):
    """Between tensors a and b, where both are finite."""

    largest: float
    distance: float
    """Σ|a − b|"""
    magnitude: float
    """Σ|a|"""
    ab: float
    aa: float
    bb: float
    finite: int
    mismatched: int
    """Places where one is NaN or infinite, and the other is not the same."""


class Agreement(NamedTuple):
    """Between the changes u and v that two models make to their base."""

    uv: float
    uu: float
    vv: float
    overlap: float
    """Places that both change."""
    conflicts: float
    """Places that they change in opposite directions."""


def measure(
    label: str, names: Sequence[str], function: Callable[..., R], *models: Mapping[str, Tensor]
) -> dict[str, R]:
    """`function` of the models' tensors under each name, on all threads."""
    with progress.task(label, sum(models[0][name].nbytes for name in names), "bytes") as task:

        def one(name: str) -> R:
            result = function(*(model[name] for model in models))
            task.advance(models[0][name].nbytes)
            return result

        return dict(zip(names, parallel_map(one, names), strict=True))


def cosine(xy: float, xx: float, yy: float) -> float:
    norms = math.sqrt(xx) * math.sqrt(yy)
    return max(-1.0, min(1.0, xy / norms)) if norms else 0.0


def spread(tensor: Tensor) -> Spread:
    return total_spread(_over_tiles(_tile_spread, tensor))


def total_spread(tiles: Sequence[Spread]) -> Spread:
    finite, total = sum(tile.finite for tile in tiles), sum(tile.total for tile in tiles)
    # Each tile's deviations are from its own mean, so a large mean does not swamp them.
    between = sum(t.finite * (t.total / t.finite - total / finite) ** 2 for t in tiles if t.finite)
    return Spread(
        finite,
        total,
        between + sum(tile.squared_deviations for tile in tiles),
        min((tile.least for tile in tiles), default=math.inf),
        max((tile.greatest for tile in tiles), default=-math.inf),
        sum(tile.zeros for tile in tiles),
        sum(tile.nans for tile in tiles),
        sum(tile.infinities for tile in tiles),
    )


def gap(a: Tensor, b: Tensor) -> Gap:
    return total_gap(_over_tiles(_tile_gap, a, b))


def total_gap(parts: Sequence[Gap]) -> Gap:
    largest, *others = zip(Gap(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0, 0), *parts, strict=True)
    return Gap(max(largest), *map(sum, others))


def agreement(a: Tensor, b: Tensor, base: Tensor) -> Agreement:
    return total_agreement(_over_tiles(_tile_agreement, a, b, base))


def total_agreement(parts: Sequence[Agreement]) -> Agreement:
    return Agreement(*map(sum, zip(Agreement(0.0, 0.0, 0.0, 0.0, 0.0), *parts, strict=True)))


def _over_tiles(function: Callable[..., R], *tensors: Tensor) -> list[R]:
    """`function` of each tile of tensors of one shape, as flat arrays of one float type."""
    assert len({tensor.shape for tensor in tensors}) == 1, "the kernels check no bounds"
    as_pairs = any(tensor.dtype.kind == "c" for tensor in tensors)

    def compute(rows: slice) -> R:
        tiles = [_floats(tensor.stored(rows).ravel(), as_pairs) for tensor in tensors]
        dtype = np.result_type(*tiles)
        return function(*(tile.astype(dtype, copy=False) for tile in tiles))

    return tensors[0].map_tiles(compute)


def _floats(tile: Array, as_pairs: bool) -> Array:
    if as_pairs:
        return tile.astype(np.complex128).view(FLOAT64)
    if tile.dtype in (FLOAT32, FLOAT64):
        return tile
    return tile.astype(FLOAT64) if tile.dtype.kind in "biu" else widen(tile)[0]


def _tile_spread(values: Array) -> Spread:
    nans = infinities = 0
    least, greatest = float(values.min()), float(values.max())
    if not (math.isfinite(least) and math.isfinite(greatest)):
        nans, infinities = int(np.isnan(values).sum()), int(np.isinf(values).sum())
        values = values[np.isfinite(values)]
        least, greatest = float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))
    total, deviations, zeros = _sum_spread(values)
    return Spread(values.size, total, deviations, least, greatest, int(zeros), nans, infinities)


def _tile_gap(a: Array, b: Array) -> Gap:
    sums = _sum_gap(a, b)
    if math.isfinite(sums[1]):
        return Gap(*sums, a.size, 0)
    finite = np.isfinite(a) & np.isfinite(b)
    alike = (a == b) | (np.isnan(a) & np.isnan(b))
    return Gap(*_sum_gap(a[finite], b[finite]), int(finite.sum()), int((~finite & ~alike).sum()))


def _tile_agreement(a: Array, b: Array, base: Array) -> Agreement:
    sums = _sum_agreement(a, b, base)
    if math.isfinite(sums[0]):
        return Agreement(*sums)
    finite = np.isfinite(a) & np.isfinite(b) & np.isfinite(base)
    return Agreement(*_sum_agreement(a[finite], b[finite], base[finite]))


@summing_kernel
def _sum_spread(values: Array) -> tuple[float, float, float]:
    total = zeros = squared_deviations = 0.0
    for i in range(values.size):
        total += np.float64(values[i])
        zeros += 1.0 if values[i] == 0 else 0.0
    mean = total / max(values.size, 1)
    for i in range(values.size):
        squared_deviations += (np.float64(values[i]) - mean) ** 2
    return total, squared_deviations, zeros


@summing_kernel
def _sum_gap(a: Array, b: Array) -> tuple[float, float, float, float, float, float]:
    distance = magnitude = ab = aa = bb = 0.0
    # As bits, which order as the floats do: a float maximum is not vectorised.
    largest = np.int64(0)
    for i in range(a.size):
        x, y = np.float64(a[i]), np.float64(b[i])
        apart = np.float64(abs(x - y))
        largest = max(largest, apart.view(np.int64))
        distance += apart
        magnitude += abs(x)
        ab += x * y
        aa += x * x
        bb += y * y
    return np.int64(largest).view(np.float64), distance, magnitude, ab, aa, bb


@summing_kernel
def _sum_agreement(a: Array, b: Array, base: Array) -> tuple[float, float, float, float, float]:
    uv = uu = vv = overlap = conflicts = 0.0
    for i in range(a.size):
        origin = np.float64(base[i])
        u, v = np.float64(a[i]) - origin, np.float64(b[i]) - origin
        uv += u * v
        uu += u * u
        vv += v * v
        overlap += 1.0 if u * v != 0 else 0.0
        conflicts += 1.0 if u * v < 0 else 0.0
    return uv, uu, vv, overlap, conflicts
