"""Compiling training's kernels on idle cores, while a first run reads its data and its model.

Helper processes take the kernels from the last to be needed to the first, and the run compiles in
its own order. Each finds in the cache what the others have finished, so they meet with no locks.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from afinar.checkpoint import jit
from afinar.kernels.backends import NUMBA
from afinar.kernels.cpu import attention
from afinar.kernels.cpu.integers import Int8
from afinar.kernels.cpu.tiles import COLUMNS
from afinar.kernels.segments import segments_of

_MOST_HELPERS = 3  # each holds torch, and the longest kernel is a fifth of the work


@contextmanager
def compiling_ahead(threads: int) -> Iterator[None]:
    """A helper that fails costs nothing, since the run compiles whatever it lacks."""
    count = 0 if jit.is_cached(attention._backward) else min(threads - 1, _MOST_HELPERS)
    command = [sys.executable, "-P", "-m", __name__, str(count)]
    nowhere = subprocess.DEVNULL
    helpers = [
        subprocess.Popen([*command, str(index)], stdin=nowhere, stdout=nowhere, stderr=nowhere)
        for index in range(count)
    ]
    try:
        yield
    finally:
        for helper in helpers:
            helper.kill()
            helper.wait()


def rehearse() -> None:
    """A layer's calls, with the types and layouts that a decoder gives them."""
    width = 4 * COLUMNS
    x, waves = torch.zeros(2, width, requires_grad=True), torch.zeros(2, 1, COLUMNS // 2)
    normed = NUMBA.rms_norm(x, torch.zeros(width), 1e-5)
    weight, a, b = Int8(torch.ones(width, width)), torch.zeros(16, width), torch.zeros(width, 16)
    qk, v = NUMBA.lora_linear(normed, weight, a, b, [width], None).view(2, 4, -1).split(3, dim=1)
    q, k = NUMBA.rotate(qk, waves, waves).split(2, dim=1)
    attended = NUMBA.attention(q, k, v.clone(), segments_of((0, 2)), 1.0, 0.0)
    gated = NUMBA.swiglu(attended.flatten(1))
    NUMBA.exponentiate(gated.detach())
    torch.autograd.backward(gated.sum())


if __name__ == "__main__":
    helpers, index = map(int, sys.argv[1:])
    for compile_one in jit.compilations(rehearse)[::-1][index::helpers]:
        compile_one()
