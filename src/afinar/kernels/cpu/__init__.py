"""Numba kernels for float32 tensors on a CPU."""
