"""Matrix products in 16-bit integers, for x86 processors with AVX2 and nothing newer.

Those have no bfloat16 arithmetic, but multiply 16-bit integers 1.6 times as fast as float32, and
neither torch nor NumPy has such a product. Each row of the left factor and column of the right
is scaled to a length of at most √(2³¹), so by Cauchy-Schwarz no int32 sum can overflow. The
result's relative error is about 3e-4, an eighth of bfloat16's.
"""

from functools import cached_property

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.autograd.cpu import parallel_kernel
from afinar.autograd.tiles import COLUMNS, INT16_ROWS, int16_tile
from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import bits_of, float_of

_BLOCK_BYTES = 200_000  # of the right factor stay in the L2 cache while the left one streams by
_DEEPEST = 1536  # longer sums are cut into segments, which keeps their precision and cache use
_LENGTH = 46300  # √(2³¹) less the √(_DEEPEST)/2 that rounding can add


def is_fastest() -> bool:
    """With AVX-512, float32 is as fast. Elsewhere the instruction does not exist."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


class Int16:
    """A `Frozen` float32 weight, packed once for each direction."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = weight.shape
        self._by_output = _pack(weight.contiguous().numpy())

    @cached_property
    def _by_input(self) -> tuple[Array, Array]:
        """Made when first needed, since evaluation never goes backward."""
        panels, scales = self._by_output
        codes = torch.from_numpy(panels.view(np.int16)).unflatten(3, (COLUMNS, 2))
        values = (
            codes.permute(0, 2, 4, 1, 3).flatten(3).flatten(1, 2)
            * torch.from_numpy(scales)[:, None]
        )
        return _pack(values.flatten(0, 1)[: self.inputs, : self.outputs].contiguous().numpy())

    def forward(self, x: Tensor) -> Tensor:
        return _multiply(x, self._by_output, self.inputs, self.outputs)

    def backward(self, grad: Tensor) -> Tensor:
        return _multiply(grad, self._by_input, self.outputs, self.inputs)


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _quantize(rows: Array, multiple: int) -> tuple[Array, Array]:
    """Codes [segments, rows, depth] and scales [segments, rows], with zeros as padding."""
    segments = -(-rows.shape[1] // _DEEPEST)
    depth = _rounded_up(-(-rows.shape[1] // segments), 2)
    codes = np.empty((segments, _rounded_up(len(rows), multiple), depth), np.int16)
    scales = np.empty(codes.shape[:2], np.float32)
    codes[:, len(rows) :] = scales[:, len(rows) :] = 0
    _quantize_rows(rows, codes, scales)
    return codes, scales


def _pack(columns: Array) -> tuple[Array, Array]:
    """Panels [segments, panels, depth / 2, 16] of pairs of codes, in the order they are read."""
    codes, scales = _quantize(columns, COLUMNS)
    pairs = codes.view(np.int32).reshape(len(codes), -1, COLUMNS, codes.shape[2] // 2)
    # torch aligns its buffers to cache lines, and NumPy does not.
    return torch.from_numpy(pairs).transpose(2, 3).contiguous().numpy(), scales


def _multiply(left: Tensor, right: tuple[Array, Array], depth: int, width: int) -> Tensor:
    if left.shape[1:] != (depth,):
        raise ValueError(f"cannot multiply {list(left.shape)} by {[depth, width]}")
    codes, scales = _quantize(left.detach().contiguous().numpy(), INT16_ROWS)
    out = torch.empty(codes.shape[1], right[1].shape[1], dtype=torch.float32)
    _product(codes.view(np.int32), scales, *right, out.numpy())
    return out[: len(left), :width].detach()


@parallel_kernel
def _quantize_rows(rows: Array, codes: Array, scales: Array) -> None:
    segments, _, depth = codes.shape
    for row in numba.prange(len(rows)):
        for segment in range(segments):
            values, out = rows[row, segment * depth : (segment + 1) * depth], codes[segment, row]
            top = np.uint32(0)
            for i in range(values.size):
                top = max(top, np.uint32(bits_of(values[i]) & 0x7FFFFFFF))
            largest = max(float_of(top), np.float32(1e-30))
            shrink, squares = np.float32(1) / largest, np.float32(0)
            for i in range(values.size):  # relative to the largest, so that no square underflows
                squares += (values[i] * shrink) ** 2
            steps = min(np.float32(_LENGTH) / np.sqrt(squares), np.float32(32767))
            gain = steps * shrink
            for i in range(values.size):
                out[i] = np.int32(np.rint(values[i] * gain))
            out[values.size :] = 0
            scales[segment, row] = float_of(top) / steps  # NaN and infinity pass through this


@parallel_kernel
def _product(
    left: Array, left_scales: Array, right: Array, right_scales: Array, out: Array
) -> None:
    segments, panels = right.shape[:2]
    groups, tiles = -(-right[0].nbytes // _BLOCK_BYTES), len(out) // INT16_ROWS
    for segment in range(segments):
        for job in numba.prange(groups * tiles):
            group, row = np.int64(job) // tiles, np.int64(job) % tiles * INT16_ROWS
            for panel in range(panels * group // groups, panels * (group + 1) // groups):
                int16_tile(
                    left[segment, row:],
                    left_scales[segment, row:],
                    right[segment, panel],
                    right_scales[segment, panel * COLUMNS :],
                    out[row:, panel * COLUMNS :],
                    segment > 0,
                )
