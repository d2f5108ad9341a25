"""Numba kernels that run between torch's operations, on as many threads as torch uses."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import numba
import numpy as np
import torch

from afinar.autograd.tiles import COLUMNS
from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import float_of
from afinar.checkpoint.jit import deferred, inline

P = ParamSpec("P")

_EXP2_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))

_config: Any = numba.config  # its settings are made at import, where mypy cannot see them

# With OpenMP, Numba and torch share one pool. Two pools would spin against each other.
_config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]


def fits_kernels(x: torch.Tensor, *widths: int) -> bool:
    """Whether the fused float32 kernels can take `x`, with products of these widths."""
    return x.is_cpu and x.dtype == torch.float32 and not any(width % COLUMNS for width in widths)


def arrays(*tensors: torch.Tensor) -> list[Array]:
    """Tensors as a kernel takes them. Those that it writes must be contiguous already."""
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def parallel_kernel(function: Callable[P, None]) -> Callable[P, None]:
    """A kernel whose `prange` loops are shared among threads. Its sums may be regrouped."""
    compiled = deferred(function, parallel=True, fastmath={"reassoc", "contract"})

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        numba.set_num_threads(min(torch.get_num_threads(), _config.NUMBA_NUM_THREADS))
        compiled(*args, **kwargs)

    return call


@inline
def exp2(x: np.float32) -> np.float32:
    """2ˣ for x ≤ 0, to float32's precision, in a form that vectorises."""
    x = np.float32(-100) if x < -100 else x  # far enough from subnormals, which are slow
    whole = np.rint(x)
    series = np.float32(0)
    for coefficient in _EXP2_SERIES:
        series = series * (x - whole) + coefficient
    return series * float_of((np.int32(whole) + 127) << 23)
