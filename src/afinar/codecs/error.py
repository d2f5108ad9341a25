"""Measuring what an encoding loses, on the values that pass through it anyway."""

import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import bits_of, float_of
from afinar.checkpoint.jit import summing_kernel

Observer = Callable[[int, Array, Array], None]
"""Takes a flat index, the float32 values that start there, and what they decode to."""


@dataclass(frozen=True)
class Error:
    """Sums over `count` values, from which every measure of error follows."""

    count: int = 0
    signal: float = 0.0
    """The sum of the values' squares."""
    squared: float = 0.0
    absolute: float = 0.0
    largest: float = 0.0

    @staticmethod
    def between(values: Array, decoded: Array) -> "Error":
        if values.size != decoded.size:
            raise ValueError(f"{values.size} values cannot be compared with {decoded.size}")
        return Error(values.size, *_sums(values.ravel(), decoded.ravel()))

    @staticmethod
    def total(errors: Iterable["Error"]) -> "Error":
        """The sums are exact, so the order in which threads finish cannot show."""
        errors = list(errors)
        return Error(
            sum(error.count for error in errors),
            math.fsum(error.signal for error in errors),
            math.fsum(error.squared for error in errors),
            math.fsum(error.absolute for error in errors),
            max((error.largest for error in errors), default=0.0),
        )

    @property
    def mean(self) -> float:
        return self.absolute / max(self.count, 1)

    @property
    def mse(self) -> float:
        return self.squared / max(self.count, 1)

    @property
    def sqnr_db(self) -> float:
        if not self.squared:
            return math.inf
        return 10 * math.log10(self.signal / self.squared) if self.signal else -math.inf


class Tally:
    """One tensor's error. Each value counts once, however often and in whatever order it comes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: list[tuple[int, int]] = []
        self._errors: list[Error] = []

    def observe(self, start: int, values: Array, decoded: Array) -> None:
        values, decoded = values.ravel(), decoded.ravel()
        for begin, end in self._claim(start, start + values.size):
            new = slice(begin - start, end - start)
            self._errors.append(Error.between(values[new], decoded[new]))

    @property
    def error(self) -> Error:
        return Error.total(self._errors)

    def _claim(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Mark a range as seen, and return the pieces of it that were not."""
        with self._lock:
            touching = [(a, b) for a, b in self._seen if a <= stop and b >= start]
            edges = [start, *(edge for span in touching for edge in span), stop]
            apart = [span for span in self._seen if span not in touching]
            self._seen = sorted([*apart, (min(edges), max(edges))])
        return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]


@summing_kernel
def _sums(values: Array, decoded: Array) -> tuple[float, float, float, float]:
    signal = squared = absolute = 0.0
    largest = np.uint32(0)
    for i in range(values.size):
        value, miss = np.float64(values[i]), abs(values[i] - decoded[i])
        signal += value * value
        squared += np.float64(miss) * np.float64(miss)
        absolute += np.float64(miss)
        largest = max(largest, bits_of(miss))
    return signal, squared, absolute, float(float_of(largest))
