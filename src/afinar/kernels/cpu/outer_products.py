"""Sums of outer products over tokens, in int16."""

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.checkpoint import Array
from afinar.kernels.cpu.integers import Packed
from afinar.kernels.cpu.launch import arrays, parallel_kernel, rounded_up
from afinar.kernels.cpu.tiles import COLUMNS, ROWS, int16_product

BAND = COLUMNS * ROWS  # whole panels, and whole tiles
_ENCODED_TOGETHER = 96  # columns
_DEEPEST = 1024  # tokens: a band then stays in the L2 cache
_LENGTH = 32767  # of a column: one code may have all of it, and no int32 sum can overflow


def add_outer_products(left: Tensor, right: Tensor, total: Tensor, *, is_new: bool = False) -> None:
    """total += leftᵀ·right, for two [tokens, width]. If they are one tensor, only the lower
    triangle is added. `total` is padded: to a multiple of BAND rows, and of COLUMNS columns.
    If it `is_new`, what it holds is ignored."""
    for start in range(0, len(left), _DEEPEST):
        tokens = slice(start, start + _DEEPEST)
        rows = _panels(left[tokens], len(total))
        columns = rows if left is right else _panels(right[tokens], total.shape[1])
        _add_product(*rows, *columns, left is right, start > 0 or not is_new, total.numpy())


def outer_products(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ·right, for two tensors of [tokens, their own width]."""
    height, width = left.shape[1], right.shape[1]
    total = left.new_empty(rounded_up(height, BAND), rounded_up(width, COLUMNS))
    add_outer_products(left, right.detach(), total, is_new=True)
    return total[:height, :width]


def by_columns(matrix: Tensor) -> Packed:
    """The right factor of [depth, columns], packed without being transposed."""
    depth, columns = matrix.shape
    segments, width = -(-depth // _DEEPEST), rounded_up(columns, COLUMNS)
    each = rounded_up(-(-depth // segments), 2)
    if (segments * each, width) != matrix.shape:
        matrix = torch.nn.functional.pad(matrix, (0, width - columns, 0, segments * each - depth))
    panels = torch.empty(segments, width // COLUMNS, each // 2, COLUMNS, dtype=torch.int32).numpy()
    scales, starts = np.empty((segments, width), np.float32), np.zeros((segments, width), np.int32)
    for k, part in enumerate(arrays(*matrix.split(each))):
        _encode(part, panels[k], scales[k])
    return Packed(panels, scales, starts, np.empty(0, np.float32), (depth, columns))


def _panels(x: Tensor, padded: int) -> tuple[Array, Array]:
    """Codes [panel, pair of tokens, column in the panel], two to an int32, and each one's scale."""
    if x.shape[1] % COLUMNS:
        x = torch.nn.functional.pad(x, (0, -x.shape[1] % COLUMNS))
    codes = torch.empty(padded // COLUMNS, (len(x) + 1) // 2, COLUMNS, dtype=torch.int32).numpy()
    scales = np.zeros(padded, np.float32)
    _encode(arrays(x)[0], codes, scales)
    return codes, scales


@parallel_kernel
def _encode(x: Array, codes: Array, scales: Array) -> None:
    tokens, width = x.shape
    for share in numba.prange(-(-width // _ENCODED_TOGETHER)):
        start = np.int64(share) * _ENCODED_TOGETHER
        count = min(_ENCODED_TOGETHER, width - start)
        gains, pairs = np.zeros(count, np.float32), np.empty(count, np.int32)
        for token in range(tokens):
            row = x[token, start:]
            for i in range(count):
                gains[i] += row[i] * row[i]
        for i in range(count):
            scales[start + i] = np.sqrt(gains[i]) / np.float32(_LENGTH)
            gains[i] = 1 / scales[start + i] if scales[start + i] > 1e-20 else 0
        for pair in range((tokens + 1) // 2):
            even, odd = x[2 * pair, start:], x[min(2 * pair + 1, tokens - 1), start:]
            has_odd = np.int32(-1 if 2 * pair + 1 < tokens else 0)
            for i in range(count):
                low, high = np.rint(even[i] * gains[i]), np.rint(odd[i] * gains[i])
                pairs[i] = np.int32(low) & 0xFFFF | np.int32(high) << 16 & has_odd
            for panel in range(count // COLUMNS):
                out, source = codes[start // COLUMNS + panel, pair], pairs[panel * COLUMNS :]
                for i in range(COLUMNS):
                    out[i] = source[i]


@parallel_kernel
def _add_product(
    left: Array,
    left_scales: Array,
    right: Array,
    right_scales: Array,
    lower: bool,
    add: bool,
    total: Array,
) -> None:
    bands, depth = len(total) // BAND, left.shape[1]
    for job in numba.prange(bands):
        # Long and short bands alternate, so that threads share a triangle evenly.
        turn = np.int64(job)
        first = (bands - 1 - turn // 2 if turn % 2 else turn // 2) * BAND
        band = np.empty((BAND, depth), np.int32)
        for row in range(BAND):
            panel = left[(first + row) // COLUMNS]
            for pair in range(depth):
                band[row, pair] = panel[pair, row % COLUMNS]
        rows, width = slice(first, first + BAND), first + BAND if lower else total.shape[1]
        panels, starts = right[: width // COLUMNS], np.zeros(width, np.int32)
        scales = left_scales[rows], right_scales[:width]
        int16_product(band, scales[0], panels, scales[1], starts, total[rows, :width], add)
