"""Numba kernels that cost nothing until their first call.

Importing Numba takes about half a second, which `--help` and `--dry-run` should not pay.
Kernels check no bounds, so their callers validate every size. Tests set NUMBA_BOUNDSCHECK=1, under
which an index outside its array raises IndexError.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, ParamSpec, TypeVar, cast

from afinar import progress

P = ParamSpec("P")
R = TypeVar("R")

never_called: set[Callable[..., Any]] = set()
"""The kernels that are imported and not yet compiled, so that a test can tell what it missed."""

_lock = threading.Lock()
_unregistered: list[Callable[..., Any]] = []
_options: dict[Callable[..., Any], dict[str, Any]] = {}
_noted: list[tuple[Callable[..., Any], tuple[Any, ...]]] | None = None


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` on first use. It runs without the GIL, in strict IEEE arithmetic."""
    return deferred(function)


def summing_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """A `kernel` whose sums may be regrouped, which lets a reduction use vector lanes."""
    return deferred(function, fastmath={"reassoc"})


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Let kernels call `function`."""
    _unregistered.append(function)
    return function


def deferred(function: Callable[P, R], **options: Any) -> Callable[P, R]:
    """A `kernel` with further options for Numba."""
    compiled: Callable[P, R] | None = None
    never_called.add(function)
    _options[function] = {"nogil": True, "error_model": "numpy", **options}

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal compiled
        if compiled is None:
            if _noted is not None:
                _noted.append((function, args))
                return cast(R, None)
            with _lock:
                compiled = compiled or _compile(function, _options[function])
        return compiled(*args, **kwargs)

    return call


def compilations(run: Callable[[], object]) -> list[Callable[[], object]]:
    """What would compile each kernel that `run` calls, in order. None of them runs.

    It is for a process that has called no kernel, and a `run` that needs no kernel's result.
    """
    import numba

    global _noted
    calls = _noted = []
    try:
        run()
    finally:
        _noted = None

    def build(function: Callable[..., Any], types: tuple[Any, ...]) -> None:
        cast(Any, _compile(function, _options[function])).compile(types)

    variants = dict.fromkeys((each, tuple(map(numba.typeof, given))) for each, given in calls)
    return [functools.partial(build, *variant) for variant in variants]


def is_cached(kernel: Callable[..., Any]) -> bool:
    """Whether it has been compiled from today's source, or else could not be kept."""
    from afinar.checkpoint.kernel_cache import KernelCache

    function = inspect.unwrap(kernel)
    try:
        return KernelCache(function, _options[function]).has_any()
    except (RuntimeError, OSError):
        return True


def _compile(function: Callable[P, R], options: dict[str, Any]) -> Callable[P, R]:
    import numba.extending

    from afinar.checkpoint.kernel_cache import KernelCache

    _announce_compiling()
    never_called.discard(function)
    while _unregistered:
        numba.extending.register_jitable(error_model="numpy", forceinline=True)(_unregistered.pop())
    if vars(numba.config)["BOUNDSCHECK"]:  # an error in a parallel loop would be lost
        options = options | {"parallel": False}
    compiled: Any = numba.njit(**options)(function)
    with suppress(RuntimeError, OSError):  # with no folder or no source, it runs uncached
        compiled._cache = KernelCache(function, options)
    return cast(Callable[P, R], compiled)


@functools.cache
def _announce_compiling() -> None:
    """Numba tells of each function that its cache lacks, under a lock, so the events nest."""
    from numba.core import event

    waits: list[ExitStack] = []

    class Announcer(event.Listener):
        def on_start(self, event: object) -> None:
            waits.append(ExitStack())
            if len(waits) == 1:
                waits[0].enter_context(
                    progress.waiting("Compiling kernels for this and later runs")
                )

        def on_end(self, event: object) -> None:
            waits.pop().close()

    register: Any = event.register
    register("numba:compile", Announcer())
