"""Starting a kernel, and what runs in its place if it cannot be built. This needs no Triton."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from afinar import progress
from afinar.kernels.tape import rehearse, taped
from afinar.wording import shortened

R = TypeVar("R")


class BuildError(Exception):
    """A kernel could not be compiled or loaded, so none of it ran."""


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, **constants: Any) -> None:
    with torch.cuda.device_of(first):  # Triton takes the current device, whatever its tensors'
        try:
            kernel[grid](first, *rest, **constants)
        except Exception as error:  # a compiler, a header or the cache's folder may be at fault
            last_line = str(error).strip().rpartition("\n")[2]
            raise BuildError(f"{type(error).__name__}: {shortened(last_line, 200)}") from error


def strided(*tensors: Tensor) -> list[Tensor]:
    """Tensors for a kernel that needs only the last axis to be contiguous."""
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def or_plain(name: str, fused: Any, plain: Callable[..., R]) -> Callable[..., R]:
    """A function or an autograd Function that gives way to `plain`, aloud, if it is not built.

    The choice holds for each kind of input, so a layer that is recomputed runs as it did before.
    """
    has_backward = isinstance(fused, type)
    run: Callable[..., Any] = taped(fused) if has_backward else fused
    built: dict[Hashable, bool] = {}

    def call(first: Tensor, *rest: Any) -> Any:
        kind = first.dtype, first.shape[1:], torch.is_grad_enabled()
        if built.get(kind, True):
            try:
                if has_backward and torch.is_grad_enabled() and kind not in built:
                    rehearse(fused, first, *rest)  # in the backward pass it is too late to give way
                    built[kind] = True
                return run(first, *rest)
            except BuildError as error:
                if all(built.values()):
                    progress.say(
                        f"The fused {name} cannot be built, so the plain one runs. {error}"
                    )
                built[kind] = False
        return plain(first, *rest)

    return call
