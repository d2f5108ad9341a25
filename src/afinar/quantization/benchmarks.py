"""What a quantization costs in error and saves in bytes, and collections of such results."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields

import numpy.typing as npt

from afinar.checkpoint.side_files import parse_json
from afinar.codecs.error import Error
from afinar.errors import InputError
from afinar.quantization.tensors import NF4Tensor, QuantizedTensor, as_array, as_float32

FORMAT_VERSION = 1

_MEASURES = ("mse", "max_error", "sqnr_db", "compression_ratio")


@dataclass(frozen=True)
class BenchmarkResult:
    name: str
    num_elements: int
    bits: int
    granularity: str
    mode: str
    mse: float
    max_error: float
    sqnr_db: float
    """10 log10(mean x² / mse): infinite if nothing is lost."""
    compression_ratio: float
    """Original bytes over stored bytes, scales included."""

    @property
    def quality_score(self) -> float:
        """Decibels for each time smaller. It falls as compression rises, so it is no ranking of
        what to deploy: `afinar.sweep` gives the Pareto front for that."""
        ratio = self.compression_ratio
        return self.sqnr_db / max(ratio, 1) if ratio > 0 else 0.0


def benchmark(
    name: str, values: npt.ArrayLike, quantized: QuantizedTensor | NF4Tensor
) -> BenchmarkResult:
    """Compare `quantized` with the `values` that it was made from. A list counts as float32."""
    original = as_array(values)
    if original.shape != quantized.shape:
        raise InputError(f"The shapes differ: {list(original.shape)} and {list(quantized.shape)}.")
    error = Error.between(as_float32(original), quantized.dequantize())
    setting: tuple[int, str, str] = (4, "group", "nf4")
    if isinstance(quantized, QuantizedTensor):
        setting = quantized.params.bits, quantized.params.granularity, quantized.params.mode
    ratio = original.nbytes / quantized.nbytes
    return BenchmarkResult(
        name, error.count, *setting, error.mse, error.largest, error.sqnr_db, ratio
    )


@dataclass
class BenchmarkSuite:
    results: list[BenchmarkResult] = field(default_factory=list)

    def __iter__(self) -> Iterator[BenchmarkResult]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def add(self, result: BenchmarkResult) -> None:
        self.results.append(result)

    def best_by_sqnr(self) -> BenchmarkResult | None:
        return max(self.results, key=lambda result: result.sqnr_db, default=None)

    def best_by_mse(self) -> BenchmarkResult | None:
        return min(self.results, key=lambda result: result.mse, default=None)

    def sorted_by_quality(self) -> list[BenchmarkResult]:
        """The highest `quality_score` first."""
        return sorted(self.results, key=lambda result: result.quality_score, reverse=True)

    def to_json(self) -> str:
        """Strict JSON, which has no infinity: one is written as the string "inf" or "-inf"."""
        rows = [
            {key.name: getattr(result, key.name) for key in fields(BenchmarkResult)}
            | {key: _spelt(getattr(result, key)) for key in _MEASURES}
            for result in self.results
        ]
        document = {"format_version": FORMAT_VERSION, "results": rows}
        return json.dumps(document, indent=2, allow_nan=False)

    @staticmethod
    def from_json(text: str) -> "BenchmarkSuite":
        document = parse_json(text.encode(), "The benchmark suite")
        if (version := document.get("format_version")) != FORMAT_VERSION:
            raise InputError(f"The benchmark suite has version {version}, not {FORMAT_VERSION}.")
        try:
            rows = [
                row | {key: float(row[key]) for key in _MEASURES} for row in document["results"]
            ]
            # Only a measure may be NaN or infinite, or the suite could not be written again.
            json.dumps([row | dict.fromkeys(_MEASURES) for row in rows], allow_nan=False)
            return BenchmarkSuite([BenchmarkResult(**row) for row in rows])
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"The benchmark suite has a malformed result: {error}.") from None


def _spelt(number: float) -> float | str:
    return float(number) if math.isfinite(number) else str(number)
