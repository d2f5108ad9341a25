"""From NF4 straight to the panels of an int8 product, with no float matrix between.

A weight that stays in NF4 is packed again for every product. Its steps are known from the first
time, so what is left is to decode, mix and round. A vector's lanes are a panel's columns, so the
mixing needs no shuffles, and the codes need no transposing.
"""

import threading
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import float32, int32
from torch import Tensor

from afinar.checkpoint import Array
from afinar.codecs.nf4 import LEVELS
from afinar.kernels.cpu.emitting import I32, I64, View, call, emitted, loop, repeated
from afinar.kernels.cpu.integer_codes import ZERO_POINT
from afinar.kernels.cpu.integers import Packed, pack, product
from afinar.kernels.cpu.launch import parallel_kernel
from afinar.kernels.cpu.tiles import COLUMNS, MIXED

_RADIX = 8  # vectors that are mixed in registers. Two such passes mix MIXED
_CODES = 8  # in a word of NF4, and the lanes of a vector
_WORDS = MIXED // 4  # of bytes, in each column of a tile
_INTEGERS, _FLOATS = ir.VectorType(I32, _CODES), ir.VectorType(ir.FloatType(), _CODES)

_scratch = threading.local()
"""One buffer serves every product. A large new one would cost more in page faults than to fill."""


class RepackedNf4:
    """A `Frozen` weight in NF4, whose products are those of `Int8`."""

    def __init__(self, decoded: Tensor, codes: Tensor, scales: Tensor, goes_backward: bool) -> None:
        """The rows and the blocks are multiples of MIXED long."""
        self.outputs = len(decoded)
        scales = scales.repeat_interleave(decoded.numel() // MIXED // len(scales))
        words = codes.view(torch.int32)
        held = words.view(self.outputs, -1).numpy(), scales.view(self.outputs, -1).numpy()
        self._by_output = _Repacker.of(pack(decoded, 8), *held, turned=False)
        if goes_backward:
            self._by_input = _Repacker.of(pack(decoded.T, 8), *held, turned=True)

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self._by_output.packed())

    def backward(self, grad: Tensor) -> Tensor:
        return product(grad, self._by_input.packed())


@dataclass(frozen=True)
class _Repacker:
    """Makes the right factor Wᵀ of a product, or W if it is `turned`."""

    codes: Array
    """int32 [outputs, inputs / 8]"""
    scales: Array
    """[outputs, inputs / MIXED]"""
    turned: bool
    gains: tuple[Array, Array]
    """For each step of the depth, in tiles and zero for padding, and for each segment's columns."""
    known: Packed
    """All but the panels."""

    @staticmethod
    def of(first: Packed, codes: Array, scales: Array, turned: bool) -> "_Repacker":
        down = np.zeros(4 * first.panels[:, 0, :, 0].size, np.float32)
        down[: first.balance.size] = 1 / first.balance
        across = 1 / np.maximum(first.scales * np.float32(MIXED), np.float32(1e-30))
        known = first._replace(panels=np.empty(0, np.int32))
        repacker = _Repacker(codes, scales, turned, (down.reshape(-1, MIXED), across), known)
        # A code at a tie may round the other way here, and the sums must start from these codes.
        sums = repacker.packed().panels.view(np.int8).sum(2, dtype=np.int32)
        known.starts[:] = -ZERO_POINT * sums.reshape(len(sums), -1, 4).sum(2)
        return repacker

    def packed(self) -> Packed:
        """It holds until this thread's next call."""
        (segments, width), words = self.known.scales.shape, self.gains[0].size // 4
        shape = segments, width // COLUMNS, words // segments, COLUMNS
        if len(getattr(_scratch, "words", ())) < width * words:
            _scratch.words = torch.empty(width * words, dtype=torch.int32).numpy()
        panels = _scratch.words[: width * words].reshape(shape)
        _repack(self.codes, self.scales, self.turned, *self.gains, panels)
        return self.known._replace(panels=panels)


@parallel_kernel
def _repack(
    codes: Array,
    scales: Array,
    turned: bool,
    depth_gains: Array,
    column_gains: Array,
    panels: Array,
) -> None:
    """A tile is MIXED steps of one panel's depth. Each job reads its own rows of the weight."""
    segments, count, words, _ = panels.shape
    each, last = words // _WORDS, len(codes) - 1  # the last row stands in for padding
    groups = segments * each
    for job in numba.prange(groups if turned else count):
        tile, levels = np.empty((MIXED, COLUMNS), np.float32), LEVELS.copy()
        by_depth = np.empty((MIXED, COLUMNS // _CODES), np.int32)
        by_column = np.zeros((MIXED // _CODES, COLUMNS), np.int32)
        down, across = np.empty(MIXED, np.float32), np.empty(COLUMNS, np.float32)
        for turn in range(count if turned else groups):
            panel, group = (turn, np.int64(job)) if turned else (np.int64(job), turn)
            segment, first = group // each, panel * COLUMNS
            if turned:
                for k in range(MIXED):
                    row = np.uint64(min(group * MIXED + k, last))
                    down[k] = depth_gains[group, k] * scales[row, np.uint64(first // MIXED)]
                    for i in range(COLUMNS // _CODES):
                        by_depth[k, i] = codes[row, np.uint64(first // _CODES + i)]
                _decode_by_depth(by_depth, levels, down, tile)
                for lane in range(COLUMNS):
                    across[lane] = column_gains[segment, np.uint64(first + lane)]
            else:
                block = np.uint64(min(group, scales.shape[1] - 1))
                for lane in range(COLUMNS):
                    row = np.uint64(min(first + lane, last))
                    gain = column_gains[segment, np.uint64(first + lane)]
                    across[lane] = gain * scales[row, block]
                    for i in range(MIXED // _CODES):
                        by_column[i, lane] = codes[
                            row, np.uint64(np.int64(block) * (MIXED // _CODES) + i)
                        ]
                _decode_by_column(by_column, levels, depth_gains[group], tile)
            _round(tile, across, panels[segment, panel, group % each * _WORDS :])


def _butterflies(build: Any, x: list[Any]) -> list[Any]:
    """The Walsh-Hadamard transform of _RADIX vectors."""
    for bit in (1, 2, 4):
        x = [
            build.fsub(x[i ^ bit], x[i]) if i & bit else build.fadd(x[i], x[i ^ bit])
            for i in range(_RADIX)
        ]
    return x


def _each(value: int) -> Any:
    return _INTEGERS([value] * _CODES)


def _decoder(by_depth: bool) -> Any:
    """Fills a tile with levels times their depth's gain, and mixes the rows that are _RADIX apart.

    A word's codes are neighbouring columns at one depth, or else neighbouring depths of a column.
    Of the two in a byte, the first is in the high half.
    """

    def decode(build: Any, words: View, levels: View, gains: View, tile: View) -> None:
        shape = (MIXED, COLUMNS // _CODES) if by_depth else (MIXED // _CODES, COLUMNS)
        words.needs(int32, *shape)
        levels.needs(float32, 2 * _CODES)
        gains.needs(float32, MIXED)
        tile.needs(float32, MIXED, COLUMNS)
        halves = [levels.vector(_FLOATS, I64(at)) for at in (_CODES, 0)]

        def level(k: Any, lane: Any) -> Any:
            if by_depth:
                word = words.repeated(_INTEGERS, k, build.udiv(lane, I64(_CODES)))
                shifts = _INTEGERS([4 * (i ^ 1) for i in range(_CODES)])
            else:
                word = words.vector(_INTEGERS, build.udiv(k, I64(_CODES)), lane)
                place = build.xor(build.trunc(build.urem(k, I64(_CODES)), I32), I32(1))
                shifts = repeated(build, build.mul(place, I32(4)), _INTEGERS)
            code = build.lshr(word, shifts)
            is_high = build.icmp_signed("<", build.shl(code, _each(28)), _each(0))
            found = (call(build, "llvm.x86.avx2.permps", _FLOATS, half, code) for half in halves)
            return build.fmul(build.select(is_high, *found), gains.repeated(_FLOATS, k))

        with loop(build, I64(COLUMNS), _CODES) as lane, loop(build, I64(_RADIX), 1) as first:
            rows = [build.add(first, I64(_RADIX * i)) for i in range(_RADIX)]
            mixed = _butterflies(build, [level(k, lane) for k in rows])
            for k, value in zip(rows, mixed, strict=True):
                build.store(value, tile.address(_FLOATS, k, lane), align=4)

    return emitted(decode)


_decode_by_depth, _decode_by_column = _decoder(True), _decoder(False)


@emitted
def _round(build: Any, tile: View, gains: View, out: View) -> None:
    """Mixes each _RADIX neighbouring rows, and rounds them with their columns' gains to bytes."""
    tile.needs(float32, MIXED, COLUMNS)
    gains.needs(float32, COLUMNS)
    out.needs(int32, _WORDS, COLUMNS)
    # Added to 1.5·2²³, a float is rounded to a whole number, which its low byte then holds.
    rounder = _FLOATS([1.5 * 2**23] * _CODES)
    with loop(build, I64(COLUMNS), _CODES) as lane, loop(build, I64(MIXED), _RADIX) as first:
        x = [tile.vector(_FLOATS, build.add(first, I64(i)), lane) for i in range(_RADIX)]
        found, gain = [_each(0), _each(0)], gains.vector(_FLOATS, lane)
        for i, value in enumerate(_butterflies(build, x)):
            rounded = call(build, f"llvm.fmuladd.v{_CODES}f32", _FLOATS, value, gain, rounder)
            code = build.and_(build.bitcast(rounded, _INTEGERS), _each(0xFF))
            found[i // 4] = build.or_(found[i // 4], build.shl(code, _each(8 * (i % 4))))
        for word, value in enumerate(found):
            place = build.add(build.udiv(first, I64(4)), I64(word))
            build.store(value, out.address(_INTEGERS, place, lane), align=4)
