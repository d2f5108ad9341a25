"""A frozen weight of 8-bit codes, which int16 inputs are multiplied by just as they are.

Nothing is widened in memory or rounded again, so this is the fastest form for x86, for one token or
for many. Each run of 32 products is summed exactly, and then scaled in float32.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import float32, int8, int32
from torch import Tensor

from afinar.checkpoint import Array
from afinar.codecs.forms import Form, Stored
from afinar.kernels.cpu.compact import TOKENS, check_indices, own_panels, side_by_side
from afinar.kernels.cpu.emitting import I32, I64, View, call, carried, emitted, loop
from afinar.kernels.cpu.integer_codes import full_shorts
from afinar.kernels.cpu.launch import arrays, parallel_kernel
from afinar.kernels.cpu.tiles import COLUMNS, LANES, add_shorts

_RUN = 32
_HALVES = range(0, COLUMNS, LANES)
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
_BYTES, _SHORTS = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (8, 16))


def takes(form: Form) -> bool:
    return form.bits == 8 and form.run % _RUN == 0 and not form.has_offsets


class ByteWeights:
    """A `Frozen` weight. Its arguments are those of `Compact`."""

    def __init__(self, parts: Sequence[tuple[Stored, int]], inputs: int) -> None:
        self.outputs, self.inputs = sum(height for _, height in parts), inputs
        codes, factors, _ = side_by_side(parts, inputs)
        _pair_up(codes)
        self._codes = codes.view(np.int8).reshape(len(codes), inputs // 2, 2 * COLUMNS)
        self._scales = factors[:, :, 0].repeat(parts[0][0].form.run // _RUN, axis=1)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (self.inputs,) or x.dtype != torch.float32:
            raise ValueError(f"cannot multiply {x.dtype} {list(x.shape)} by {self.inputs} inputs")
        out = x.new_empty(x.shape[0], width := len(self._codes) * COLUMNS)
        _multiply(torch.get_num_threads(), self._codes, self._scales, *arrays(x, out))
        return out if width == self.outputs else out[:, : self.outputs].contiguous()

    def backward(self, grad: Tensor) -> Tensor:
        return grad @ self.rows(torch.arange(self.outputs))

    def rows(self, indices: Tensor) -> Tensor:
        panels, lanes = np.divmod(check_indices(indices, self.outputs), COLUMNS)
        codes = self._codes.reshape(len(self._codes), -1, COLUMNS, 2)[panels, :, lanes]
        values = codes.reshape(len(codes), -1, _RUN) * self._scales[panels, :, lanes, None]
        return torch.from_numpy(values.reshape(len(codes), self.inputs))


@parallel_kernel
def _pair_up(codes: Array) -> None:
    """In place: signed codes, with each column's for two inputs side by side."""
    for panel in numba.prange(len(codes)):
        own = codes[panel].copy()
        pairs = codes[panel].reshape(len(own) // 2, COLUMNS, 2)
        for k in range(len(own)):
            for lane in range(COLUMNS):
                pairs[k // 2, lane, k % 2] = own[k, lane] ^ 0x80


def _tile_product(height: int) -> Any:
    def byte_product(
        build: Any, left: View, steps: View, codes: View, scales: View, out: View
    ) -> None:
        """`left` is [tokens, words of two inputs], and `codes` one panel. Whole tiles only."""
        count, runs = out.shape[0], scales.shape[0]
        words = build.mul(runs, I64(_RUN // 2))
        left.needs(int32, count, words)
        steps.needs(float32, count, multiple=height)
        codes.needs(int8, words, 2 * COLUMNS, contiguous=2)
        scales.needs(float32, runs, COLUMNS, contiguous=2)
        out.needs(float32, count, COLUMNS)
        places = [(row, half) for row in range(height) for half in _HALVES]

        def add_run(totals: dict[Any, Any], run: Any) -> dict[Any, Any]:
            first = build.mul(run, I64(_RUN // 2))

            def add_words(sums: dict[Any, Any], word: Any) -> dict[Any, Any]:
                k = build.add(first, word)
                for more in range(2):
                    across = {
                        half: codes.vector(_BYTES, k, skip=(more * COLUMNS + half) // 2)
                        for half in _HALVES
                    }
                    across = {half: build.sext(each, _SHORTS) for half, each in across.items()}
                    for row, half in places:
                        pair = left.repeated(_INTEGERS, rows[row], k, skip=more)
                        sums[row, half] = add_shorts(build, sums[row, half], pair, across[half])
                return sums

            sums = carried(
                build, dict.fromkeys(places, _INTEGERS(None)), I64(_RUN // 2), 2, add_words
            )
            for row, half in places:
                terms = (
                    build.sitofp(sums[row, half], _FLOATS),
                    scales.vector(_FLOATS, run, skip=half),
                )
                totals[row, half] = call(
                    build, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *terms, totals[row, half]
                )
            return totals

        with loop(build, count, height) as top:
            rows = [build.add(top, I64(row)) for row in range(height)]
            totals = carried(build, dict.fromkeys(places, _FLOATS(None)), runs, 1, add_run)
            for (row, half), total in totals.items():
                scaled = build.fmul(total, steps.repeated(_FLOATS, rows[row]))
                build.store(scaled, out.address(_FLOATS, rows[row], skip=half), align=4)

    return emitted(byte_product)


_HEIGHT = 4
_product, _row_product = _tile_product(_HEIGHT), _tile_product(1)


@parallel_kernel
def _multiply(threads: int, codes: Array, scales: Array, x: Array, out: Array) -> None:
    left, steps = np.empty((len(x), x.shape[1] // 2), np.int32), np.empty(len(x), np.float32)
    for token in range(len(x) if len(x) < _HEIGHT else 0):  # too few to share out
        steps[token] = full_shorts(x[token], left[token].view(np.int16))
    if len(x) >= _HEIGHT:
        for token in numba.prange(len(x)):
            steps[token] = full_shorts(x[token], left[token].view(np.int16))
    for share in numba.prange(threads):
        for top in range(0, len(x), TOKENS):
            end = min(top + TOKENS, len(x))
            edge = end - (end - top) % _HEIGHT
            for panel in range(*own_panels(len(codes), np.int64(share), threads)):
                own, sums = codes[panel], out[:, panel * COLUMNS : (panel + 1) * COLUMNS]
                _product(left[top:], steps[top:], own, scales[panel], sums[top:edge])
                _row_product(left[edge:], steps[edge:], own, scales[panel], sums[edge:end])
