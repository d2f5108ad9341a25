"""Compile each Triton kernel to machine code, with no GPU: `python -m tests.kernels.compiling`.

The interpreter accepts much that the compiler refuses. Arguments such as `90 bfloat16 128` choose
the compute capability, the dtype and the size of a head.
"""

import importlib
import pkgutil
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from afinar.kernels import gpu
from afinar.kernels.gpu import attention, logits, nf4, pointwise, rounding
from afinar.kernels.segments import segments_of
from afinar.kernels.tape import rehearse

SHARED_MEMORY = 99 * 1024  # the least that a GPU has from Ampere on


def call_everything(dtype, size):
    q, k = (torch.zeros(4, heads, size, dtype=dtype) for heads in (8, 2))
    x, wave = torch.zeros(4, 4096, dtype=dtype), q[:, :1, : size // 2]
    rehearse(attention.FusedAttention, q, k, k, segments_of((1, 4)), 0.1)
    spans = np.array([(row, 0, 1) for row in range(4)])
    attention.cached_attention(q, k, k, k.new_zeros(2, 4, 2, 16, size), spans, 0.1, 16)
    rehearse(pointwise.FusedRmsNorm, x, x[0], 1e-5)
    rehearse(pointwise.FusedSwiGlu, x)
    rehearse(pointwise.FusedRotate, q, wave, wave)
    logits.exponentiate(x.new_zeros(2, 50_257))
    nf4.decode(torch.zeros(4, 32, dtype=torch.uint8), torch.zeros(4), torch.zeros(256, 2), dtype)
    block, runs = torch.zeros(64, 64), torch.zeros(64, dtype=torch.int64)
    for table in (None, torch.zeros(16)):
        rounding.round_block(block, block, block, torch.zeros(1, 2, 64), runs, 15, table)


def compile_only(kernel, grid, *arguments, **constants):
    compiled = kernel.warmup(*arguments, grid=grid, **constants)
    print(f"{compiled.name}: {compiled.metadata.shared:,} bytes of shared memory")
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY
    launched.add(kernel.fn.__module__)


if __name__ == "__main__":
    capability, dtype, size = sys.argv[1:] or ("90", "bfloat16", "128")
    target, launched = GPUTarget("cuda", int(capability), 32), set()
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    names = [f"{gpu.__name__}.{each.name}" for each in pkgutil.iter_modules(gpu.__path__)]
    modules = [each for each in map(importlib.import_module, names) if hasattr(each, "triton")]
    for module in modules:
        module.launch = compile_only
    call_everything(getattr(torch, dtype), int(size))
    assert launched == {module.__name__ for module in modules}
