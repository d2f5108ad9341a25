"""Evenly spaced levels: finding each run's scale and zero point, and rounding values to them.

Codes are unsigned here, and value = scale * (code - zero). A symmetric grid is one whose zero is
always 2 ** (bits - 1).
"""

import math
import re
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from afinar.checkpoint import Array, DType
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.jit import kernel, summing_kernel
from afinar.codecs import runs

Granularity = Literal["tensor", "channel", "group"]
RangeMethod = Literal["minmax", "percentile", "mse"]

DEFAULT_GROUP_SIZE = 64
DEFAULT_PERCENTILE = 99.9

_NAME = re.compile(r"int([2-8])-(?:(tensor|channel)|g([1-9]\d{0,17}))(-asym)?")
_COARSE_STEP, _COARSE_STEPS, _PATIENCE = 0.9, 40, 3
_FINE_STEPS = (0.92, 0.94, 0.96, 0.98, 1.02, 1.04, 1.06, 1.08)


@dataclass(frozen=True)
class Grid:
    bits: int
    granularity: Granularity
    group_size: int | None = None
    symmetric: bool = True
    range_method: RangeMethod = "minmax"
    percentile: float = DEFAULT_PERCENTILE

    @property
    def name(self) -> str:
        """All that decoding needs to know, such as int4-g64-asym or int8-channel."""
        sharing = f"g{self.group_size}" if self.granularity == "group" else self.granularity
        return f"int{self.bits}-{sharing}{'' if self.symmetric else '-asym'}"

    @staticmethod
    def named(name: str) -> "Grid | None":
        if not (match := _NAME.fullmatch(name)):
            return None
        granularity = cast(Granularity, match[2] or "group")
        return Grid(int(match[1]), granularity, int(match[3]) if match[3] else None, not match[4])

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def run_length(self, shape: tuple[int, ...]) -> int:
        """How many of the flattened values share a scale."""
        size = math.prod(shape)
        lengths = {"tensor": size, "channel": math.prod(shape[1:]), "group": self.group_size or 1}
        return max(1, min(lengths[self.granularity], size))


def calibrate(
    values: Array, length: int, grid: Grid, scale_dtype: DType = FLOAT32
) -> tuple[Array, Array]:
    """A float32 scale, which `scale_dtype` holds exactly, and a uint8 zero for each run."""
    if grid.range_method == "percentile":
        return spanning(*_percentiles(values, length, grid), grid, scale_dtype)
    lowest, highest = runs.extremes(values, length)
    if grid.range_method == "mse":
        share = _best_share(values, length, lowest, highest, grid, scale_dtype)
        lowest, highest = lowest * share, highest * share
    return spanning(lowest, highest, grid, scale_dtype)


def spanning(lowest: Array, highest: Array, grid: Grid, scale_dtype: DType) -> tuple[Array, Array]:
    """The scales and zeros that cover these ranges, and zero."""
    below, above = -np.minimum(lowest, 0, dtype=float), np.maximum(highest, 0, dtype=float)
    if grid.symmetric:
        width, steps = np.maximum(below, above), grid.middle - 1
        zeros = np.full(width.shape, grid.middle, np.uint8)
    else:
        width, steps = below + above, 2 * grid.middle - 1
        zeros = (below * steps / np.maximum(width, 1e-300) + 0.5).astype(np.uint8)
    exact = (width / steps).astype(np.float32)
    exact[exact == 0] = 1  # runtimes divide by it
    if scale_dtype == FLOAT32:
        return exact, zeros
    # Rounding a bfloat16 scale down would leave the largest 8-bit values a whole step short.
    scales = exact.astype(scale_dtype)
    scales.view(np.uint16)[:] += scales.astype(np.float32) < exact
    return scales.astype(np.float32), zeros


def quantize(values: Array, length: int, scales: Array, zeros: Array, grid: Grid) -> Array:
    codes = np.empty(values.size, np.uint8)
    _quantize(values, length, scales, zeros, grid.symmetric, 2 * grid.middle - 1, codes)
    return codes


def _percentiles(values: Array, length: int, grid: Grid) -> tuple[Array, Array]:
    whole = values.size - values.size % length
    samples = np.abs(values) if grid.symmetric else values
    matrices = samples[:whole].reshape(-1, length), samples[whole:].reshape(1, -1)
    wanted = [100 - grid.percentile, grid.percentile]
    lowest, highest = np.hstack([np.percentile(m, wanted, axis=1) for m in matrices if m.size])
    return lowest, highest


def _best_share(
    values: Array, length: int, lowest: Array, highest: Array, grid: Grid, scale_dtype: DType
) -> Array:
    """The share of each run's range that leaves the least squared error: coarse, then fine."""
    best, least = np.ones(lowest.size), np.full(lowest.size, np.inf)
    errors = np.empty(lowest.size)

    def attempt(share: Array) -> None:
        scales, zeros = spanning(lowest * share, highest * share, grid, scale_dtype)
        _squared_errors(values, length, scales, zeros, 2 * grid.middle - 1, errors)
        better = errors < least
        np.copyto(best, share, where=better)
        np.copyto(least, errors, where=better)

    # Each run stops by itself, so that its result does not depend on which others came with it.
    for step in range(_COARSE_STEPS):
        floor = best * _COARSE_STEP**_PATIENCE
        if (floor > _COARSE_STEP**step * 1.001).all():
            break
        attempt(np.maximum(_COARSE_STEP**step, floor))
    coarse = best.copy()
    for factor in _FINE_STEPS:
        attempt(np.minimum(coarse * factor, 1))
    return best


@kernel
def _quantize(
    values: Array, length: int, scales: Array, zeros: Array, symmetric: bool, top: int, codes: Array
) -> None:
    for index in range(scales.size):
        run, out = values[index * length : (index + 1) * length], codes[index * length :]
        # Halves round away from zero: the values' zero if symmetric, and otherwise the codes'.
        after = np.int32(zeros[index] if symmetric else 0)
        before, scale = np.float32(zeros[index] - after), scales[index]
        least, greatest = np.float32(-after), np.float32(top - after)
        for i in range(run.size):
            position = runs.clamped(run[i] / scale + before, least, greatest)
            out[i] = runs.round_half_away(position) + after


@summing_kernel
def _squared_errors(
    values: Array, length: int, scales: Array, zeros: Array, top: int, errors: Array
) -> None:
    for index in range(scales.size):
        run, scale = values[index * length : (index + 1) * length], scales[index]
        least, greatest = -np.float32(zeros[index]), np.float32(top - zeros[index])
        total = 0.0
        for i in range(run.size):
            position = run[i] / scale
            miss = position - np.rint(runs.clamped(position, least, greatest))
            total += np.float64(miss * miss)
        errors[index] = total * scale * scale
