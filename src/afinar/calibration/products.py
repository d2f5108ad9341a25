"""Sums of outer products over tokens, which are much of calibration's time.

They are float32, or int16 where that is faster. In bfloat16 a Hessian is not positive definite,
but in int16 it is the exact Hessian of slightly rounded inputs.
"""

from collections.abc import Iterable

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.autograd.cpu import parallel_kernel
from afinar.autograd.tiles import COLUMNS, ROWS, int16_product
from afinar.checkpoint import Array
from afinar.nn.precision import Compute

_FLOAT_BAND = 256
_INT16_BAND = COLUMNS * ROWS  # whole panels, and whole tiles
_DEEPEST = 1024  # tokens: a band then stays in the L2 cache
_LENGTH = 32767  # of a column: one code may have all of it, and no int32 sum can overflow


def gram(batches: Iterable[Tensor], compute: Compute) -> Tensor:
    """The sum of xᵀ·x over batches of [tokens, width]. Only one triangle is computed."""
    lower = _total(((x, x) for x in batches), compute).tril_()
    return lower + lower.tril(-1).T


def cross(pairs: Iterable[tuple[Tensor, Tensor]], compute: Compute) -> Tensor:
    """The sum of aᵀ·b over pairs of batches of one shape."""
    return _total(pairs, compute).contiguous()


def _total(pairs: Iterable[tuple[Tensor, Tensor]], compute: Compute) -> Tensor:
    """For pairs that are one tensor twice, only the lower triangle is right."""
    add, total = _add_int16 if compute.name == "int16" else _add_floats, None
    for left, right in pairs:
        width = left.shape[1]
        if total is None:
            total = left.new_zeros(2 * [width + -width % _INT16_BAND])
        add(left, right, total)
    assert total is not None, "there is at least one window"
    return total[:width, :width]


def _add_floats(left: Tensor, right: Tensor, total: Tensor) -> None:
    width = left.shape[1]
    for start in range(0, width, _FLOAT_BAND):
        band = slice(start, min(start + _FLOAT_BAND, width))
        across = slice(band.stop if left is right else width)
        total[band, across].addmm_(left[:, band].T, right[:, across])


def _add_int16(left: Tensor, right: Tensor, total: Tensor) -> None:
    for start in range(0, len(left), _DEEPEST):
        tokens = slice(start, start + _DEEPEST)
        rows = _panels(left[tokens], len(total))
        columns = rows if left is right else _panels(right[tokens], len(total))
        _add_product(*rows, *columns, left is right, total.numpy())


def _panels(x: Tensor, padded: int) -> tuple[Array, Array]:
    """Codes [panel, pair of tokens, column in the panel], two to an int32, and each one's scale."""
    if len(x) % 2 or x.shape[1] % COLUMNS:
        x = torch.nn.functional.pad(x, (0, -x.shape[1] % COLUMNS, 0, len(x) % 2))
    codes = torch.empty(padded // COLUMNS, len(x) // 2, COLUMNS, dtype=torch.int32).numpy()
    scales = np.zeros(padded, np.float32)
    _encode(x.contiguous().numpy(), codes, scales)
    return codes, scales


@parallel_kernel
def _encode(x: Array, codes: Array, scales: Array) -> None:
    tokens, width = x.shape
    for share in numba.prange(-(-width // _FLOAT_BAND)):
        start = np.int64(share) * _FLOAT_BAND
        count = min(_FLOAT_BAND, width - start)
        gains, pairs = np.zeros(count, np.float32), np.empty(count, np.int32)
        for token in range(tokens):
            row = x[token, start:]
            for i in range(count):
                gains[i] += row[i] * row[i]
        for i in range(count):
            scales[start + i] = np.sqrt(gains[i]) / np.float32(_LENGTH)
            gains[i] = 1 / scales[start + i] if scales[start + i] > 1e-20 else 0
        for pair in range(tokens // 2):
            even, odd = x[2 * pair, start:], x[2 * pair + 1, start:]
            for i in range(count):
                low, high = np.rint(even[i] * gains[i]), np.rint(odd[i] * gains[i])
                pairs[i] = np.int32(low) & 0xFFFF | np.int32(high) << 16
            for panel in range(count // COLUMNS):
                out, source = codes[start // COLUMNS + panel, pair], pairs[panel * COLUMNS :]
                for i in range(COLUMNS):
                    out[i] = source[i]


@parallel_kernel
def _add_product(
    left: Array, left_scales: Array, right: Array, right_scales: Array, lower: bool, total: Array
) -> None:
    bands, depth = len(total) // _INT16_BAND, left.shape[1]
    for job in numba.prange(bands):
        # Long and short bands alternate, so that threads share a triangle evenly.
        turn = np.int64(job)
        first = (bands - 1 - turn // 2 if turn % 2 else turn // 2) * _INT16_BAND
        band = np.empty((_INT16_BAND, depth), np.int32)
        for row in range(_INT16_BAND):
            panel = left[(first + row) // COLUMNS]
            for pair in range(depth):
                band[row, pair] = panel[pair, row % COLUMNS]
        rows, width = (
            slice(first, first + _INT16_BAND),
            first + _INT16_BAND if lower else len(total),
        )
        starts = np.zeros(width, np.int32)
        panels = right[: width // COLUMNS]
        int16_product(band, left_scales[rows], panels, right_scales, starts, total[rows], True)
