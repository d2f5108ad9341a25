"""Quantizing single tensors and measuring the error. `afinar.quantize` does whole models."""

from afinar.quantization.benchmarks import BenchmarkResult, BenchmarkSuite, benchmark
from afinar.quantization.tensors import (
    NF4Tensor,
    QuantizedTensor,
    QuantParams,
    calibrate,
    dequantize_with_params,
    quantize_nf4,
    quantize_tensor,
    quantize_with_params,
)

__all__ = [
    "BenchmarkResult",
    "BenchmarkSuite",
    "NF4Tensor",
    "QuantParams",
    "QuantizedTensor",
    "benchmark",
    "calibrate",
    "dequantize_with_params",
    "quantize_nf4",
    "quantize_tensor",
    "quantize_with_params",
]
