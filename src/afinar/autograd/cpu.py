"""Numba kernels that run between torch's operations, on as many threads as torch uses."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numba
import torch

from afinar.checkpoint.jit import deferred

P = ParamSpec("P")

_config: Any = numba.config  # its settings are made at import, where mypy cannot see them

# With OpenMP, Numba and torch share one pool. Two pools would spin against each other.
_config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]


def parallel_kernel(function: Callable[P, None]) -> Callable[P, None]:
    """A kernel whose `prange` loops are shared among threads. Its sums may be regrouped."""
    compiled = deferred(function, parallel=True, fastmath={"reassoc", "contract"})

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        numba.set_num_threads(min(torch.get_num_threads(), _config.NUMBA_NUM_THREADS))
        compiled(*args, **kwargs)

    return call
