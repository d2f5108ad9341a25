"""Numba kernels that run between torch's operations, on as many threads as torch uses."""

import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ParamSpec

import numba
import numpy as np
import torch
from numba.np.ufunc.parallel import threading_layer

from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import float_of
from afinar.checkpoint.jit import deferred, inline
from afinar.kernels.cpu.tiles import ROWS

P = ParamSpec("P")

LOG2_E = np.float32(math.log2(math.e))
EXP2_FLOOR = np.float32(-100)  # far enough from subnormals, which are slow
EXP2_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))

_config: Any = numba.config  # its settings are made at import, where mypy cannot see them

# With OpenMP, Numba and torch share one pool. Two pools would spin against each other.
# On macOS, conda gives each an OpenMP of its own, and loading the second ends the process.
_config.THREADING_LAYER_PRIORITY = (
    ["tbb", "workqueue", "omp"] if sys.platform == "darwin" else ["omp", "tbb", "workqueue"]
)
_ONE_AT_A_TIME = threading.Lock()

_told = threading.local()
"""The count that Numba was last given in this thread. Giving it is slow."""


def arrays(*tensors: torch.Tensor) -> list[Array]:
    """Tensors as a kernel takes them. Those that it writes must be contiguous already."""
    return [(x if x.is_contiguous() else x.contiguous()).numpy(force=True) for x in tensors]


def strided_arrays(*tensors: torch.Tensor) -> list[Array]:
    """The same for a kernel that needs only the last axis to be contiguous."""
    return [(x if x.stride(-1) == 1 else x.contiguous()).numpy(force=True) for x in tensors]


@inline
def rounded_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def shares(count: int, most: int) -> Array:
    """The edges of even blocks of at most `most` rows, as many for each thread."""
    blocks = rounded_up(-(-count // max(most, 1)) or 1, torch.get_num_threads())
    tiles = -(-count // ROWS)
    return np.array([min(tiles * i // blocks * ROWS, count) for i in range(blocks + 1)])


def parallel_kernel(function: Callable[P, None]) -> Callable[P, None]:
    """A kernel whose `prange` loops are shared among threads. Its sums may be regrouped."""
    return _threaded(function, fastmath={"reassoc", "contract"})


def strict_parallel_kernel(function: Callable[P, None]) -> Callable[P, None]:
    """The same in IEEE arithmetic, for a sum of two products. Either could be fused with the sum,
    and a kernel that was just compiled does not always choose as its cached copy does."""
    return _threaded(function)


def _threaded(function: Callable[P, None], **options: Any) -> Callable[P, None]:
    compiled = deferred(function, parallel=True, **options)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        if (threads := torch.get_num_threads()) != getattr(_told, "threads", None):
            numba.set_num_threads(min(threads, _config.NUMBA_NUM_THREADS))
            _told.threads = threads
        with _turn():
            compiled(*args, **kwargs)
        if torch.get_num_threads() != threads:  # starting Numba's pool resets OpenMP's count
            torch.set_num_threads(threads)

    return call


@functools.cache
def _turn() -> AbstractContextManager[object]:
    """Numba's own pool, which it uses where there is no OpenMP, aborts if two threads enter it."""
    return _ONE_AT_A_TIME if threading_layer() == "workqueue" else nullcontext()


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    """Run this thread's torch operations, and so its kernels, on `count` threads."""
    of_torch, of_numba = torch.get_num_threads(), numba.get_num_threads()
    torch.set_num_threads(count)
    _told.threads = None
    try:
        yield
    finally:
        numba.set_num_threads(of_numba)
        _told.threads = None
        torch.set_num_threads(of_torch)


@inline
def exp2(x: np.float32) -> np.float32:
    """2ˣ for x ≤ 0, to float32's precision, in a form that vectorises."""
    x = EXP2_FLOOR if x < EXP2_FLOOR else x
    whole = np.rint(x)
    series = np.float32(0)
    for coefficient in EXP2_SERIES:
        series = series * (x - whole) + coefficient
    return series * float_of((np.int32(whole) + 127) << 23)
