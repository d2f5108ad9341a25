"""The ways in which llama.cpp's copy of a tensor differs from transformers'."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from afinar.checkpoint import Array, Json, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.views import regrouped, reshaped, take_rows, transposed
from afinar.errors import InputError

Shape = tuple[int, ...]


def same_shape(shape: Shape, settings: Json) -> Shape:
    return shape


@dataclass(frozen=True)
class Layout:
    """A change and its reverse. Each function also takes the settings of the tensor's layer."""

    apply: Callable[[Tensor, Json], Tensor]
    undo: Callable[[Tensor, Json], Tensor]
    shape: Callable[[Shape, Json], Shape] = same_shape
    groups: Callable[[Json], tuple[int, int]] | None = None
    """Set if it regroups the columns, which must then be quantized in their new order."""


def rows_in(order: Callable[[int, Json], Array]) -> Layout:
    """`order` takes the number of rows, and gives the one that goes in each place."""
    return Layout(
        lambda tensor, settings: take_rows(tensor, order(tensor.shape[0], settings)),
        lambda tensor, settings: take_rows(tensor, np.argsort(order(tensor.shape[0], settings))),
    )


def columns_in(groups: Callable[[Json], tuple[int, int]]) -> Layout:
    """The columns as `views.regrouped` orders them."""
    return Layout(
        lambda tensor, settings: regrouped(tensor, groups(settings)),
        lambda tensor, settings: regrouped(tensor, groups(settings)[::-1]),
        groups=groups,
    )


def reshaping(new: Callable[[Shape, Json], Shape], old: Callable[[Shape], Shape]) -> Layout:
    return Layout(
        lambda tensor, settings: reshaped(tensor, new(tensor.shape, settings)),
        lambda tensor, settings: reshaped(tensor, old(tensor.shape)),
        new,
    )


def squeezed(axis: int) -> Layout:
    """Without an axis of length 1."""
    return reshaping(
        lambda shape, settings: shape[:axis] + shape[axis + 1 :],
        lambda shape: (*shape[:axis], 1, *shape[axis:]),
    )


def pointwise(function: Callable[[Array], Array], inverse: Callable[[Array], Array]) -> Layout:
    def mapped(tensor: Tensor, change: Callable[[Array], Array]) -> Tensor:
        def read(rows: slice) -> Array:
            with np.errstate(all="ignore"):  # writers stop at what is not finite
                return change(tensor.values(rows))

        return replace(tensor.astype(FLOAT32), read=read)

    return Layout(
        lambda tensor, settings: mapped(tensor, function),
        lambda tensor, settings: mapped(tensor, inverse),
    )


def _pairs_together(rows: int, settings: Json) -> Array:
    if settings["head_dim"] % 2:
        raise InputError(f"Heads of odd size, here {settings['head_dim']}, cannot be rotated.")
    return np.arange(rows).reshape(-1, 2, settings["head_dim"] // 2).swapaxes(1, 2).ravel()


INTERLEAVED = rows_in(_pairs_together)
"""Within each head of size d, rows 2j and 2j + 1 are transformers' rows j and j + d/2."""

TRANSPOSED = Layout(
    lambda tensor, settings: transposed(tensor),
    lambda tensor, settings: transposed(tensor),
    lambda shape, settings: (*shape[:-2], shape[-1], shape[-2]),
)
PLUS_ONE = pointwise(lambda values: values + 1, lambda values: values - 1)
