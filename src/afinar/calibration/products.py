"""Sums of outer products over tokens, which are much of calibration's time.

They are float32, or int16 where that is faster. In bfloat16 a Hessian is not positive definite,
but in int16 it is the exact Hessian of slightly rounded inputs.
"""

from collections.abc import Iterable

from torch import Tensor

from afinar.kernels.cpu.outer_products import BAND, add_outer_products
from afinar.nn.precision import Compute

_FLOAT_BAND = 256


def gram(batches: Iterable[Tensor], compute: Compute) -> Tensor:
    """The sum of xᵀ·x over batches of [tokens, width]. Only one triangle is computed."""
    lower = _total(((x, x) for x in batches), compute).tril_()
    return lower + lower.tril(-1).T


def cross(pairs: Iterable[tuple[Tensor, Tensor]], compute: Compute) -> Tensor:
    """The sum of aᵀ·b over pairs of batches of one shape."""
    return _total(pairs, compute).contiguous()


def _total(pairs: Iterable[tuple[Tensor, Tensor]], compute: Compute) -> Tensor:
    """For pairs that are one tensor twice, only the lower triangle is right."""
    add, total = add_outer_products if compute.name == "int16" else _add_floats, None
    for left, right in pairs:
        width = left.shape[1]
        if total is None:
            total = left.new_zeros(2 * [width + -width % BAND])
        add(left, right, total)
    assert total is not None, "there is at least one window"
    return total[:width, :width]


def _add_floats(left: Tensor, right: Tensor, total: Tensor) -> None:
    width = left.shape[1]
    for start in range(0, width, _FLOAT_BAND):
        band = slice(start, min(start + _FLOAT_BAND, width))
        across = slice(band.stop if left is right else width)
        total[band, across].addmm_(left[:, band].T, right[:, across])
