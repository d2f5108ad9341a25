"""Matrix products in small integers, for x86 processors with AVX2.

Those multiply 16-bit integers about 1.6 times as fast as float32, and bytes about 3 times.
`integer_codes` says how the factors are rounded.
"""

from functools import cached_property
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline
from afinar.kernels.cpu.emitting import claim
from afinar.kernels.cpu.integer_codes import input_bytes, shorts, weight_bytes
from afinar.kernels.cpu.launch import arrays, parallel_kernel, rounded_up, shares
from afinar.kernels.cpu.tiles import COLUMNS, MIXED, int8_product, int16_product

_DEEPEST = 1536  # longer sums are cut into segments, which keeps their precision and cache use
_BLOCK_ROWS = 48  # of the left factor stay in the cache while the right one streams by
_SIGNS = np.random.RandomState(0).choice([-1, 1], 4 * MIXED).astype(np.float32)


class Packed(NamedTuple):
    """The right factor of a product, in the order that it is read."""

    panels: Array
    """[segments, columns / 16, words, 16] int32, each of which holds two codes or four."""
    scales: Array
    """[segments, columns]"""
    starts: Array
    """[segments, columns] int32, which take the left factor's zero point out of each sum."""
    balance: Array
    """For bytes, what the left factor's columns are multiplied by. Empty for 16-bit codes."""
    shape: tuple[int, int]
    """The depth and the columns, before padding."""


class Int16:
    """A `Frozen` float32 weight, whose products have a relative error of about 3e-4."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = weight.shape
        self._by_output = pack(weight, 16)

    @cached_property
    def _by_input(self) -> Packed:
        """Made when first needed, since evaluation never goes backward."""
        codes = torch.from_numpy(self._by_output.panels.view(np.int16)).unflatten(3, (COLUMNS, 2))
        codes = codes.permute(0, 2, 4, 1, 3).flatten(3).flatten(1, 2)  # [segments, depth, columns]
        values = codes * torch.from_numpy(self._by_output.scales)[:, None]
        return pack(values.flatten(0, 1)[: self.inputs, : self.outputs], 16)

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self._by_output)

    def backward(self, grad: Tensor) -> Tensor:
        return product(grad, self._by_input)


class Int8:
    """A `Frozen` float32 weight, whose products have a relative error of about 2e-2."""

    def __init__(self, weight: Tensor, goes_backward: bool = True) -> None:
        self.outputs = len(weight)
        self._by_output = pack(weight, 8)
        self._by_input = pack(weight.T, 8) if goes_backward else None

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self._by_output)

    def backward(self, grad: Tensor) -> Tensor:
        assert self._by_input
        return product(grad, self._by_input)


def pack(weight: Tensor, bits: int) -> Packed:
    """The factor Wᵀ, from W of [columns, depth], which may be a transposed view."""
    (columns, depth), turned = weight.shape, weight.T.is_contiguous()
    [matrix] = arrays(weight.T if turned else weight)
    segments, width = -(-depth // _DEEPEST), rounded_up(columns, COLUMNS)
    words = rounded_up(-(-depth // segments), MIXED) * bits // 32
    # torch aligns its buffers to cache lines, and NumPy does not.
    panels = torch.empty(segments, width // COLUMNS, words, COLUMNS, dtype=torch.int32).numpy()
    scales, starts = np.empty((segments, width), np.float32), np.zeros((segments, width), np.int32)
    balance = _balance(matrix, turned) if bits == 8 else np.empty(0, np.float32)
    _pack(matrix, turned, 1 / balance, panels, scales, starts)
    return Packed(panels, scales, starts, balance, (depth, columns))


def _balance(matrix: Array, turned: bool) -> Array:
    """The weights of each input get the same length, since large inputs meet small weights.

    The signs are arbitrary. They keep a constant or periodic input from being mixed into one value.
    """
    lengths = np.zeros((torch.get_num_threads(), matrix.shape[0 if turned else 1]), np.float32)
    _sum_squares(matrix, turned, lengths)
    lengths = np.sqrt(lengths.sum(0))
    signs = np.resize(_SIGNS, lengths.shape)
    return np.asarray(signs * np.maximum(lengths, max(1e-6 * lengths.max(), 1e-18)), np.float32)


def product(left: Tensor, right: Packed) -> Tensor:
    depth, columns = right.shape
    if left.shape[1:] != (depth,) or left.dtype != torch.float32:
        raise ValueError(f"cannot multiply {left.dtype} {list(left.shape)} by {[depth, columns]}")
    out = torch.empty(len(left), right.scales.shape[1], dtype=torch.float32)
    rows, sums = arrays(left, out)
    _product(shares(len(left), _BLOCK_ROWS), np.zeros(1, np.int64), rows, *right[:-1], sums)
    return out if columns == out.shape[1] else out[:, :columns].contiguous()


@parallel_kernel
def _sum_squares(matrix: Array, by_row: bool, sums: Array) -> None:
    for share in numba.prange(len(sums)):
        for row in range(np.int64(share), len(matrix), len(sums)):
            values, total = matrix[row], np.float32(0)
            if by_row:
                for i in range(values.size):
                    total += values[i] * values[i]
                sums[share, row] = total
            else:
                for i in range(values.size):
                    sums[share, i] += values[i] * values[i]


@parallel_kernel
def _pack(
    matrix: Array, turned: bool, gains: Array, panels: Array, scales: Array, starts: Array
) -> None:
    segments, count, words, _ = panels.shape
    depth = words * (4 if gains.size else 2)
    for panel in numba.prange(count):
        codes, mixed = np.empty((COLUMNS, words), np.int32), np.empty(depth, np.float32)
        first = np.int64(panel) * COLUMNS
        own = _columns(matrix, first) if turned else matrix[first : first + COLUMNS]
        for segment in range(segments):
            part = slice(segment * depth, (segment + 1) * depth)
            for lane in range(COLUMNS):
                column, values = first + lane, own[min(lane, len(own) - 1), part]  # or padding
                if gains.size:
                    scale, start = weight_bytes(values, gains[part], mixed, codes[lane])
                    scales[segment, column], starts[segment, column] = scale, start
                else:
                    scales[segment, column] = shorts(values, codes[lane].view(np.int16))
            for word in range(words):
                for lane in range(COLUMNS):
                    panels[segment, panel, word, lane] = codes[lane, word]


@inline
def _columns(matrix: Array, first: np.int64) -> Array:
    """One panel's columns as rows."""
    rows = np.empty((min(COLUMNS, matrix.shape[1] - first), len(matrix)), np.float32)
    for i in range(len(matrix)):
        for lane in range(len(rows)):
            rows[lane, i] = matrix[i, np.uint64(first + lane)]
    return rows


@parallel_kernel
def _product(
    edges: Array,
    taken: Array,
    left: Array,
    panels: Array,
    scales: Array,
    starts: Array,
    balance: Array,
    out: Array,
) -> None:
    """Threads take blocks as they become free, so a slower core does not hold up the others."""
    segments, _, words, _ = panels.shape
    depth, blocks = words * (4 if balance.size else 2), len(edges) - 1
    for _ in numba.prange(blocks):
        mixed, turn = np.empty(depth, np.float32), np.empty(1, np.int64)
        claim(taken, turn)
        while turn[0] < blocks:
            block = slice(edges[turn[0]], edges[turn[0] + 1])
            rows, sums = left[block], out[block]
            codes, steps = np.empty((len(rows), words), np.int32), np.empty(len(rows), np.float32)
            for k in range(segments):
                part = slice(k * depth, (k + 1) * depth)
                if balance.size:
                    for row in range(len(rows)):
                        steps[row] = input_bytes(rows[row, part], balance[part], mixed, codes[row])
                    int8_product(codes, steps, panels[k], scales[k], starts[k], sums, k > 0)
                else:
                    for row in range(len(rows)):
                        steps[row] = shorts(rows[row, part], codes[row].view(np.int16))
                    int16_product(codes, steps, panels[k], scales[k], starts[k], sums, k > 0)
            claim(taken, turn)
