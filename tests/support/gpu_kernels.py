"""Running the Triton kernels with no GPU: in Triton's interpreter, or only through its compiler."""

import importlib.util

import pytest
import torch

from afinar.kernels import backends

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(
    not importlib.util.find_spec("triton"), reason="Triton is missing: run `make test-triton`"
)


def on_the_cpu(monkeypatch):
    """Send a CPU's tensors to the back end of a GPU."""
    fused = backends.fused_gpu()
    for name in ("PLAIN", "NUMBA"):
        monkeypatch.setattr(backends, name, fused)
