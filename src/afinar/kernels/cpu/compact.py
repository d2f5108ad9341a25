"""A frozen weight that stays as small as it is stored, and is widened in the cache as it is used.

The widening is exact, so in float32 the result is that of the decoded weight. A token's result does
not depend on the tokens that it is multiplied with, to the last bit.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline
from afinar.checkpoint.scheduler import parallel_map
from afinar.checkpoint.tensor import TILE_ELEMENTS
from afinar.codecs.forms import BRAIN_FLOAT, CODE_SHIFT, PERIOD, Form, Stored
from afinar.kernels.cpu.integer_codes import shorts, step_of_shorts
from afinar.kernels.cpu.launch import arrays, parallel_kernel, rounded_up
from afinar.kernels.cpu.tiles import COLUMNS, int16_product, int16_row_product, multiply
from afinar.kernels.cpu.widening import add_row, widen, widen_to_shorts

TOKENS = 240  # stay in the cache while the panels stream by
_FEW = 2  # so many tokens are multiplied one by one, and not in a tile


class Panels(NamedTuple):
    """The arrays of `Rows`, with the axes [panel, ..., COLUMNS], and the fields of their `Form`."""

    codes: Array
    factors: Array
    multipliers: Array
    pieces: Array
    levels: Array
    kind: int
    bits: int
    block: int
    run: int
    zero: int
    inputs: int


class Compact:
    """A `Frozen` weight for float32 on a CPU. A segment is `PERIOD` of its inputs."""

    def __init__(self, parts: Sequence[tuple[Stored, int]], inputs: int, in_shorts: bool) -> None:
        """Matrices of one form with their heights, which but for the last fill whole panels."""
        form = parts[0][0].form
        self.outputs, self.inputs = sum(height for _, height in parts), inputs
        self._width = rounded_up(self.outputs, COLUMNS)
        settings = form.kind, form.bits, form.block, form.run, form.zero, inputs
        self._panels = Panels(*side_by_side(parts, inputs), *_tables(form), *settings)
        self._steps: Array | None = None
        """[panels, segments, COLUMNS]: what 1 stands for, if weights are rounded to int16."""
        if in_shorts:
            shape = self._width // COLUMNS, -(-inputs // PERIOD), COLUMNS
            self._steps = np.empty(shape, np.float32)
            _find_steps(self._panels, self._steps)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (self.inputs,) or x.dtype != torch.float32:
            raise ValueError(f"cannot multiply {x.dtype} {list(x.shape)} by {self.inputs} inputs")
        out, threads = torch.empty(len(x), self._width, dtype=x.dtype), torch.get_num_threads()
        if self._steps is None:
            _multiply(threads, self._panels, *arrays(x, out))
        else:
            _multiply_shorts(threads, self._panels, self._steps, *arrays(x, out))
        return out if self._width == self.outputs else out[:, : self.outputs].contiguous()

    def backward(self, grad: Tensor) -> Tensor:
        return grad @ self.rows(torch.arange(self.outputs))

    def rows(self, indices: Tensor) -> Tensor:
        """W[indices], as an embedding gives them."""
        out = torch.empty(len(indices), self.inputs, dtype=torch.float32)
        _look_up(self._panels, check_indices(indices, self.outputs), *arrays(out))
        return out


def check_indices(indices: Tensor, count: int) -> Array:
    [found] = arrays(indices)
    if found.size and not 0 <= found.min() <= found.max() < count:
        raise IndexError(f"a token is not among the {count} of the embedding")
    return found


def side_by_side(parts: Sequence[tuple[Stored, int]], inputs: int) -> tuple[Array, Array, Array]:
    count = -(-sum(height for _, height in parts) // COLUMNS)
    codes, factors, multipliers = (
        np.zeros((count, *each.shape[1:], COLUMNS), each.dtype)
        for each in parts[0][0].read(slice(0, 1))
    )
    tiles, above, step = [], 0, rounded_up(-(-TILE_ELEMENTS // inputs), COLUMNS)
    for stored, height in parts:
        tiles += [(stored, above, slice(i, min(i + step, height))) for i in range(0, height, step)]
        above += height

    def fill(tile: tuple[Stored, int, slice]) -> None:
        stored, above, rows = tile
        for panels, found in zip((codes, factors, multipliers), stored.read(rows), strict=True):
            for first in range(0, len(found) if found.size else 0, COLUMNS):
                some = np.moveaxis(found[first : first + COLUMNS], 0, -1)
                panels[(above + rows.start + first) // COLUMNS, ..., : some.shape[-1]] = some

    parallel_map(fill, tiles)
    return codes, factors, multipliers


@functools.cache
def _tables(form: Form) -> tuple[Array, Array]:
    levels = np.array(form.levels or [0] * 16, np.float32) * 2**CODE_SHIFT
    return np.array(form.pieces, np.uint32).view(np.int32), levels


@inline
def _segment(weight: Panels, panel: int, first: int, gains: Array, room: Array) -> Array:
    """Fills and returns the terms of the segment from input `first` on, times `gains`."""
    _, factors, multipliers, _, _, kind, _, block, run, zero, inputs = weight
    if kind >= BRAIN_FLOAT:
        for lane in range(COLUMNS):
            room[0, 0, lane], room[0, 1, lane] = gains[lane], 0
        return room[:1]
    terms, sides = room[: min(PERIOD, inputs - first) // run], factors.shape[2]
    first_run, unit, lowest = first // run, np.float32(2.0**-CODE_SHIFT), np.float32(-zero)
    first_block, blocks_a_run = first // block, run // block  # the latter is 1 or, for a K type, 0
    for index in range(len(terms)):
        own, of_block = terms[index], factors[panel, first_block + index * blocks_a_run]
        for side in range(sides):
            for lane in range(COLUMNS):
                own[side, lane] = of_block[side, lane] * gains[lane]
            if multipliers.shape[1]:
                for lane in range(COLUMNS):
                    own[side, lane] *= np.float32(multipliers[panel, first_run + index, side, lane])
        for lane in range(COLUMNS):
            if sides == 1:
                own[1, lane] = own[0, lane] * lowest
            own[0, lane] *= unit
    return terms


@inline
def _codes(weight: Panels, panel: int, first: int) -> Array:
    return weight.codes[panel, first * weight.bits // 8 :]


@inline
def own_panels(count: int, share: np.int64, threads: int) -> tuple[np.int64, np.int64]:
    return count * share // threads, count * (share + 1) // threads


@inline
def _room() -> tuple[Array, Array, Array]:
    """Gains of 1; and room for a segment's terms, and for its values."""
    terms = np.empty((PERIOD // 16, 2, COLUMNS), np.float32)
    return np.ones(COLUMNS, np.float32), terms, np.empty((PERIOD, COLUMNS), np.float32)


@parallel_kernel
def _multiply(threads: int, weight: Panels, x: Array, out: Array) -> None:
    count, pieces, levels, kind = len(weight.codes), weight.pieces, weight.levels, weight.kind
    for share in numba.prange(threads):
        ones, room, wide = _room()
        for top in range(0, len(x), TOKENS):
            for panel in range(*own_panels(count, np.int64(share), threads)):
                sums = out[top : top + TOKENS, panel * COLUMNS : (panel + 1) * COLUMNS]
                for first in range(0, x.shape[1], PERIOD):
                    part = x[top : top + TOKENS, first : first + PERIOD]
                    codes, terms = (
                        _codes(weight, panel, first),
                        _segment(weight, panel, first, ones, room),
                    )
                    if len(part) > _FEW:
                        widen(codes, pieces, levels, kind, terms, wide[: part.shape[1]])
                        multiply(part, wide, sums, first > 0)
                        continue
                    for token in range(len(part)):
                        if not first:
                            sums[token] = 0
                        add_row(codes, pieces, levels, kind, terms, part[token], sums[token])


@parallel_kernel
def _multiply_shorts(threads: int, weight: Panels, steps: Array, x: Array, out: Array) -> None:
    count, pieces, levels, kind = len(weight.codes), weight.pieces, weight.levels, weight.kind
    left = np.empty((steps.shape[1], len(x), PERIOD // 2), np.int32)
    left_steps = np.empty(left.shape[:2], np.float32)
    for token in numba.prange(len(x)):
        for k in range(len(left)):
            values = x[token, k * PERIOD : (k + 1) * PERIOD]
            left_steps[k, token] = shorts(values, left[k, token].view(np.int16))
    for share in numba.prange(threads):
        gains, room, _ = _room()
        right, starts = np.empty((1, PERIOD // 2, COLUMNS), np.int32), np.zeros(COLUMNS, np.int32)
        for top in range(0, len(x), TOKENS):
            for panel in range(*own_panels(count, np.int64(share), threads)):
                sums = out[top : top + TOKENS, panel * COLUMNS : (panel + 1) * COLUMNS]
                for k in range(len(left)):
                    first, own = k * PERIOD, steps[panel, k]
                    for lane in range(COLUMNS):
                        gains[lane] = np.float32(1) / own[lane]
                    words = min(PERIOD, x.shape[1] - first) // 2
                    terms = _segment(weight, panel, first, gains, room)
                    widen_to_shorts(
                        _codes(weight, panel, first), pieces, levels, kind, terms, right[0, :words]
                    )
                    part, part_steps = left[k, top : top + TOKENS, :words], left_steps[k, top:]
                    if len(part) > _FEW:
                        int16_product(part, part_steps, right, own, starts, sums, k > 0)
                    else:
                        int16_row_product(part, part_steps, right, own, starts, sums, k > 0)


@inline
def _widened(
    weight: Panels, panel: int, first: int, ones: Array, room: Array, wide: Array
) -> Array:
    values, terms = wide[: weight.inputs - first], _segment(weight, panel, first, ones, room)
    widen(_codes(weight, panel, first), weight.pieces, weight.levels, weight.kind, terms, values)
    return values


@parallel_kernel
def _find_steps(weight: Panels, steps: Array) -> None:
    for panel in numba.prange(len(steps)):
        ones, room, wide = _room()
        for k in range(steps.shape[1]):
            values = _widened(weight, int(panel), k * PERIOD, ones, room, wide)
            squares, tops = np.zeros(COLUMNS, np.float32), np.zeros(COLUMNS, np.float32)
            for i in range(len(values)):
                for lane in range(COLUMNS):
                    squares[lane] += values[i, lane] * values[i, lane]
                    tops[lane] = max(tops[lane], abs(values[i, lane]))
            for lane in range(COLUMNS):
                steps[panel, k, lane] = step_of_shorts(np.sqrt(squares[lane]), tops[lane])


@parallel_kernel
def _look_up(weight: Panels, indices: Array, out: Array) -> None:
    for token in numba.prange(len(indices)):
        ones, room, wide = _room()
        panel, lane = divmod(indices[token], COLUMNS)
        for first in range(0, out.shape[1], PERIOD):
            values = _widened(weight, panel, first, ones, room, wide)
            for i in range(len(values)):
                out[token, first + i] = values[i, lane]
