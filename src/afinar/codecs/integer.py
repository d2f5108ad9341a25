"""Lazy tensors stored as packed integer codes, with a scale and perhaps a zero for each run.

Each part is a column, so that it can be read a tile at a time. A part computes the scales that it
needs and keeps none, which reads the source once for each part but keeps memory flat.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from afinar.checkpoint import Array, DType, Encoding, Tensor
from afinar.checkpoint.dtypes import FLOAT32, UINT8
from afinar.checkpoint.scheduler import once, parallel_map
from afinar.checkpoint.tensor import TILE_ELEMENTS
from afinar.codecs import flat, integer_grid, packing, runs
from afinar.codecs.error import Observer
from afinar.codecs.integer_grid import Grid

CODES, SCALES, ZEROS = "codes", "scales", "zero_points"

_Calibrated = Callable[[int, int], tuple[Array, Array, Array]]
"""Maps a flat range to its values, and the scales and zeros of the runs that it touches."""


def part_sizes(shape: tuple[int, ...], dtype: DType, grid: Grid) -> dict[str, tuple[int, DType]]:
    """Each part's length and dtype. Runtimes hold scales in the model's 16-bit dtype."""
    size = math.prod(shape)
    count = -(-size // grid.run_length(shape))
    return {
        CODES: (packing.packed_size(size, grid.bits), UINT8),
        SCALES: (count, dtype if dtype.itemsize == 2 else FLOAT32),
        **({} if grid.symmetric else {ZEROS: (count, UINT8)}),
    }


def encode(tensor: Tensor, grid: Grid, observe: Observer | None = None) -> Tensor:
    sizes = part_sizes(tensor.shape, tensor.dtype, grid)
    length, bits = grid.run_length(tensor.shape), grid.bits
    calibrated, parameters = _calibration(tensor, grid, sizes[SCALES][1])

    def coded(start: int, stop: int, decoded: bool) -> Array:
        values, scales, zeros = calibrated(start, stop)
        codes = integer_grid.quantize(values, length, scales, zeros, grid)
        if not (observe or decoded):
            return codes
        restored = runs.expand(codes, length, scales, zeros)
        if observe:
            observe(start, values, restored)
        return restored if decoded else codes

    def packed(start: int, stop: int) -> Array:
        eights = flat.covering(start, stop, bits)  # eight codes fill `bits` bytes
        first, last = 8 * eights.start, min(8 * eights.stop, tensor.size)
        codes = flat.by_runs(first, last, length, partial(coded, decoded=False))
        return packing.pack(codes, bits)[start - bits * eights.start :][: stop - start]

    spans: dict[str, tuple[flat.Span, float]] = {
        CODES: (packed, 8 / bits),
        SCALES: (lambda first, last: parameters(first, last)[0], length),
        ZEROS: (lambda first, last: parameters(first, last)[1], length),
    }
    parts = {
        name: flat.tensor_of((count, 1), dtype, tensor.label, *spans[name])
        for name, (count, dtype) in sizes.items()
    }
    values = partial(flat.by_runs, length=length, compute=partial(coded, decoded=True))
    result = flat.tensor_of(tensor.shape, tensor.dtype, tensor.label, values)
    return replace(result, encoding=Encoding(grid.name, parts))


def decode(parts: Mapping[str, Tensor], shape: tuple[int, ...], dtype: DType, grid: Grid) -> Tensor:
    """The tensor that `parts` encode. They must be of the sizes that `part_sizes` gives."""
    length, codes = grid.run_length(shape), unpacked(parts[CODES], grid.bits)

    def restore(start: int, stop: int) -> Array:
        touched = flat.covering(start, stop, length)
        zeros = grid.middle if grid.symmetric else parts[ZEROS].read(touched).ravel()
        return runs.expand(codes(start, stop), length, parts[SCALES].values(touched).ravel(), zeros)

    values = partial(flat.by_runs, length=length, compute=restore)
    result = flat.tensor_of(shape, dtype, parts[CODES].label, values)
    return replace(result, encoding=Encoding(grid.name, parts))


def unpacked(packed: Tensor, bits: int) -> flat.Span:
    """The codes in `packed`, a byte each."""
    stream = flat.elements(packed)

    def codes(start: int, stop: int) -> Array:
        eights = flat.covering(start, stop, 8)
        found = packing.unpack(stream(bits * eights.start, bits * eights.stop), bits)
        return found[start % 8 :][: stop - start]

    return codes


def _calibration(
    tensor: Tensor, grid: Grid, scale_dtype: DType
) -> tuple[_Calibrated, Callable[[int, int], tuple[Array, Array]]]:
    """Functions for a range of values, and for a range of runs."""
    length, source = grid.run_length(tensor.shape), flat.values(tensor)

    def of_short_runs(start: int, stop: int) -> tuple[Array, Array, Array]:
        touched = flat.covering(start, stop, length)
        values = source(touched.start * length, touched.stop * length)
        scales, zeros = integer_grid.calibrate(values, length, grid, scale_dtype)
        return values[start % length :][: stop - start], scales, zeros

    if length <= TILE_ELEMENTS:
        return of_short_runs, lambda first, last: of_short_runs(first * length, last * length)[1:]

    def of_long_run(start: int) -> tuple[Array, Array]:
        stop = min(start + length, tensor.size)

        def evidence(at: int) -> Array:  # min-max needs only each tile's extremes
            values = source(at, min(at + TILE_ELEMENTS, stop))
            is_minmax = grid.range_method == "minmax"
            return np.concatenate(runs.extremes(values, values.size)) if is_minmax else values

        sample = np.concatenate(parallel_map(evidence, range(start, stop, TILE_ELEMENTS)))
        return integer_grid.calibrate(sample, sample.size, grid, scale_dtype)

    kept = once(lambda: [of_long_run(start) for start in range(0, tensor.size, length)])

    def parameters(first: int, last: int) -> tuple[Array, Array]:
        scales, zeros = map(np.concatenate, zip(*kept()[first:last], strict=True))
        return scales, zeros

    def of_long_runs(start: int, stop: int) -> tuple[Array, Array, Array]:
        touched = flat.covering(start, stop, length)
        return source(start, stop), *parameters(touched.start, touched.stop)

    return of_long_runs, parameters
