"""The loops of our matrix products.

A fast product keeps a tile of its output in vector registers while it sums, and Numba's vectoriser
cannot be led to do that. Each function here is called from a kernel and runs on one thread.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import float32, int32

from afinar.kernels.cpu.emitting import I32, I64, View, call, carried, emitted, loop, targets

ROWS = 6  # of a tile, which is two vectors wide: 12 of AVX2's 16 registers hold its sums
FEW_ROWS = 4  # the fewest whose sums keep the multipliers busy
COLUMNS = 16  # of one panel of an integer product's right factor
MIXED = 64
"""How many neighbours `hadamard` mixes."""

# Processors with AVX-512 but no VNNI slow their clocks for it. Either width gives the same bits.
LANES = 16 if targets("avx512vnni") else 8
_INTEGERS, _FLOATS = ir.VectorType(I32, LANES), ir.VectorType(ir.FloatType(), LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_ONES = _SHORTS([1] * _SHORTS.count)

_Tile = dict[tuple[int, int], Any]
"""A vector for each row and half."""


@contextmanager
def _row_tiles(out: View, height: int) -> Iterator[list[Any]]:
    """At the lower edge the last row stands in for those that do not exist."""
    build = out.build
    last = build.sub(out.shape[0], I64(1))
    with loop(build, out.shape[0], height) as first:
        yield [
            call(build, "llvm.smin.i64", I64, last, build.add(first, I64(row)))
            for row in range(height)
        ]


def _column_tiles(out: View, emit: Callable[[Any, tuple[int, ...]], None]) -> None:
    """Loop over `emit(first column, where each half begins)`. The last tile may have one half."""
    build, width = out.build, out.shape[1]
    paired = build.and_(width, I64(-2 * LANES))
    with loop(build, paired, 2 * LANES) as column:
        emit(column, (0, LANES))
    if LANES == COLUMNS:
        with build.if_then(build.icmp_signed("<", paired, width)):
            emit(paired, (0,))


def _store(tile: _Tile, out: View, rows: list[Any], column: Any, add: Any) -> None:
    """Every load comes before any store, so a row that is listed twice is added to once."""
    build = out.build
    places = [out.address(_FLOATS, rows[row], column, skip=half) for row, half in tile]
    with build.if_else(add) as branches:
        for adding, branch in zip((True, False), branches, strict=True):
            with branch:
                values = [
                    build.fadd(value, build.load(place, align=4)) if adding else value
                    for place, value in zip(places, tile.values(), strict=True)
                ]
                for place, value in zip(places, values, strict=True):
                    build.store(value, place, align=4)


def _float_product(build: Any, left: View, right: View, out: View, add: Any, tall: int) -> None:
    (height, width), depth = out.shape, left.shape[1]
    left.needs(float32, height, depth, contiguous=0)
    right.needs(float32, depth, width)
    out.needs(float32, height, width, multiple=COLUMNS)

    def fill(column: Any, halves: tuple[int, ...]) -> None:
        def step(sums: _Tile, k: Any) -> _Tile:
            across = {half: right.vector(_FLOATS, k, column, skip=half) for half in halves}
            for row, source in enumerate(rows):
                value = left.repeated(_FLOATS, source, k)
                for half in halves:
                    terms = value, across[half], sums[row, half]
                    sums[row, half] = call(build, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *terms)
            return sums

        zeros = {(row, half): _FLOATS(None) for row in range(tall) for half in halves}
        _store(carried(build, zeros, depth, 1, step), out, rows, column, add)

    with _row_tiles(out, tall) as rows:
        _column_tiles(out, fill)


@emitted
def multiply(build: Any, left: View, right: View, out: View, add: Any) -> None:
    """out = left·right, or out += left·right, in float32."""
    _float_product(build, left, right, out, add, ROWS)


@emitted
def multiply_few(build: Any, left: View, right: View, out: View, add: Any) -> None:
    """The same bits in lower tiles, which waste less on an output of a few rows."""
    _float_product(build, left, right, out, add, FEW_ROWS)


def add_shorts(build: Any, total: Any, first: Any, second: Any) -> Any:
    """Add two int16 products to each 32-bit lane. With VNNI, LLVM makes it one instruction."""
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    shorts = (build.bitcast(vector, _SHORTS) for vector in (first, second))
    return build.add(total, call(build, name, _INTEGERS, *shorts))


def _add_byte_pairs(build: Any, total: Any, first: Any, second: Any) -> Any:
    """Add two products of an unsigned and a signed byte to each 16-bit lane."""
    pair = (build.bitcast(vector, _BYTES) for vector in (first, second))
    sums = call(build, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, *pair)
    return _pinned(build, build.add(total, sums))


def _add_byte_quads(build: Any, total: Any, first: Any, second: Any) -> Any:
    """Add four such products to each 32-bit lane, with VNNI."""
    return call(build, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", _INTEGERS, total, first, second)


def _pinned(build: Any, vector: Any) -> Any:
    """Stops LLVM from regrouping a sum in a way that needs more registers than there are."""
    return build.asm(ir.FunctionType(vector.type, [vector.type]), "", "=x,0", [vector], True)


def _integer_product(add_products: Callable[..., Any], words: int = 1, height: int = ROWS) -> Any:
    """If `words` is more than 1, that many steps are added up in 16 bits before being widened."""

    def integer_product(
        build: Any,
        left: View,  # words of codes
        row_scales: View,
        right: View,  # words of codes, in panels
        column_scales: View,
        starts: View,  # what each column's sums begin at
        out: View,
        add: Any,
    ) -> None:
        (count, width), depth = out.shape, left.shape[1]
        left.needs(int32, count, depth, multiple=words)
        row_scales.needs(float32, count)
        right.needs(int32, build.udiv(width, I64(COLUMNS)), depth, COLUMNS, contiguous=2)
        column_scales.needs(float32, width)
        starts.needs(int32, width)
        out.needs(float32, count, width, multiple=COLUMNS)

        def fill(rows: list[Any], column: Any, halves: tuple[int, ...]) -> None:
            panels = {at: build.udiv(build.add(column, I64(at)), I64(COLUMNS)) for at in halves}
            for row, line in itertools.product(rows, range(0, len(halves) * LANES, COLUMNS)):
                _prefetch(build, out.address(_FLOATS, row, column, skip=line))

            def step(sums: _Tile, k: Any) -> _Tile:
                terms = sums if words == 1 else dict.fromkeys(sums, _SHORTS(None))
                for word in range(words):
                    across = {
                        half: right.vector(_INTEGERS, at, k, skip=word * COLUMNS + half % COLUMNS)
                        for half, at in panels.items()
                    }
                    for row, source in enumerate(rows):
                        value = left.repeated(_INTEGERS, source, k, skip=word)
                        for half in halves:
                            place = row, half
                            terms[place] = add_products(build, terms[place], value, across[half])
                if words == 1:
                    return terms
                return {at: add_shorts(build, sums[at], terms[at], _ONES) for at in sums}

            start = {
                (row, half): starts.vector(_INTEGERS, column, skip=half)
                for row in range(height)
                for half in halves
            }
            tile = carried(build, start, depth, words, step)
            for (row, half), total in tile.items():
                scales = row_scales.repeated(_FLOATS, rows[row])
                scaled = build.fmul(build.sitofp(total, _FLOATS), scales)
                scales = column_scales.vector(_FLOATS, column, skip=half)
                tile[row, half] = build.fmul(scaled, scales)
            _store(tile, out, rows, column, add)

        def fill_down(column: Any, halves: tuple[int, ...]) -> None:
            with _row_tiles(out, height) as rows:
                fill(rows, column, halves)

        _column_tiles(out, fill_down)

    return emitted(integer_product)


def _prefetch(build: Any, place: Any) -> None:
    """The output is cold, and can arrive while the sums are made."""
    hint = map(I32, (1, 3, 1))  # for writing, to the nearest cache, as data
    call(build, "llvm.prefetch.p0", ir.VoidType(), place, *hint)


int16_product = _integer_product(add_shorts)
int16_row_product = _integer_product(add_shorts, height=1)
int8_product = (  # both give the same bits
    _integer_product(_add_byte_quads)
    if targets("avx512vnni", "avxvnni")
    else _integer_product(_add_byte_pairs, words=4, height=ROWS // 2)  # two sums for each place
)


@emitted
def hadamard(build: Any, values: View) -> None:
    """The Walsh-Hadamard transform of each MIXED values, in place. Lengths grow by √MIXED."""
    values.needs(float32, values.shape[0], multiple=MIXED)
    block, indices = ir.VectorType(ir.FloatType(), MIXED), ir.VectorType(I32, MIXED)
    with loop(build, values.shape[0], MIXED) as start:
        x = values.vector(block, start)
        for bit in (1 << level for level in range(MIXED.bit_length() - 1)):
            partners = build.shuffle_vector(x, x, indices([i ^ bit for i in range(MIXED)]))
            signs = block([-1.0 if i & bit else 1.0 for i in range(MIXED)])
            x = call(build, f"llvm.fmuladd.v{MIXED}f32", block, x, signs, partners)
        build.store(x, values.address(block, start), align=4)
