"""Loops that turn a segment of a stored panel into values. `codecs/forms.py` says how.

A panel is `COLUMNS` rows of a weight, whose bytes lie side by side: `codes` is [bytes, COLUMNS]. So
one vector holds one input's weight for each of those outputs, whatever the layout within a row.
`terms` is [runs, 2, COLUMNS]: each run's scale, and its offset. `levels` are what the 16 codes of
the kind `LEVEL` stand for, scaled as an integer code would be.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32, int32, uint8

from afinar.codecs.forms import (
    BRAIN_FLOAT,
    CODE_SHIFT,
    HALF_FLOAT,
    LEVEL,
    ONE_PIECE,
    TWO_PIECES,
)
from afinar.kernels.cpu.emitting import I32, I64, View, call, emitted, loop, targets
from afinar.kernels.cpu.tiles import COLUMNS

HAS_HALF_FLOATS = targets("f16c", "fp-armv8")

_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), COLUMNS), ir.VectorType(I32, COLUMNS)
_BYTES = ir.VectorType(ir.IntType(8), COLUMNS)
_KINDS = (ONE_PIECE, TWO_PIECES, LEVEL, BRAIN_FLOAT, *([HALF_FLOAT] if HAS_HALF_FLOATS else []))
_ROUNDER = _FLOATS(
    [1.5 * 2**23] * COLUMNS
)  # added to a float, it leaves an integer in the low bits

_Weights = Callable[[Any], Any]
"""Emits the vector of weights for one input."""


@emitted
def widen(
    build: Any, codes: View, pieces: View, levels: View, kind: Any, terms: View, out: View
) -> None:
    """`out` is [inputs, COLUMNS]."""
    out.needs(float32, out.shape[0], COLUMNS)

    def store(weights: _Weights, k: Any) -> None:
        build.store(weights(k), out.address(_FLOATS, k), align=4)

    _each_input(build, codes, pieces, levels, kind, terms, out.shape[0], 1, store)


@emitted
def widen_to_shorts(
    build: Any, codes: View, pieces: View, levels: View, kind: Any, terms: View, out: View
) -> None:
    """`out` is [inputs / 2, COLUMNS] words of two rounded values, as `int16_product` takes them."""
    out.needs(int32, out.shape[0], COLUMNS)

    def store(weights: _Weights, k: Any) -> None:
        low, high = (
            build.bitcast(build.fadd(weights(each), _ROUNDER), _INTEGERS)
            for each in (k, build.add(k, I64(1)))
        )
        low, high = build.and_(low, _all(0xFFFF)), build.shl(high, _all(16))
        build.store(build.or_(low, high), out.address(_INTEGERS, build.lshr(k, I64(1))), align=4)

    _each_input(
        build, codes, pieces, levels, kind, terms, build.mul(out.shape[0], I64(2)), 2, store
    )


@emitted
def add_row(
    build: Any, codes: View, pieces: View, levels: View, kind: Any, terms: View, x: View, out: View
) -> None:
    """out += x·weights for one token, with the same bits as `multiply` gives from `widen`."""
    x.needs(float32, x.shape[0], contiguous=0)
    out.needs(float32, COLUMNS)
    with build.goto_entry_block():
        total = build.alloca(_FLOATS)
    build.store(_FLOATS(None), total)

    def add(weights: _Weights, k: Any) -> None:
        build.store(_fused(build, x.repeated(_FLOATS, k), weights(k), build.load(total)), total)

    _each_input(build, codes, pieces, levels, kind, terms, x.shape[0], 1, add)
    sums = build.fadd(build.load(total), out.vector(_FLOATS))
    build.store(sums, out.address(_FLOATS), align=4)


def _each_input(
    build: Any,
    codes: View,
    pieces: View,
    levels: View,
    kind: Any,
    terms: View,
    count: Any,
    step: int,
    emit: Callable[[_Weights, Any], None],
) -> None:
    """A loop over the runs and their inputs, once for each kind of form."""
    pieces.needs(int32, count, 2, 3, contiguous=2)
    terms.needs(float32, terms.shape[0], 2, COLUMNS, contiguous=2)
    levels.needs(float32, 16)
    run = build.sdiv(count, terms.shape[0])

    def weights(of_kind: int, scale: Any, offset: Any) -> _Weights:
        def at(k: Any) -> Any:
            bits = _piece(build, codes, pieces, k, 0)
            if of_kind not in (ONE_PIECE, LEVEL):
                bits = build.or_(bits, _piece(build, codes, pieces, k, 1))
            return _fused(build, _value(build, of_kind, bits, levels), scale, offset)

        return at

    for each in _KINDS:
        is_chosen = build.icmp_signed("==", kind, kind.type(each))
        with build.if_then(is_chosen), loop(build, terms.shape[0], 1) as index:
            pair = (terms.vector(_FLOATS, index, skip=side * COLUMNS) for side in (0, 1))
            of_run, first = weights(each, *pair), build.mul(index, run)
            with loop(build, run, step) as k:
                emit(of_run, build.add(first, k))


def _piece(build: Any, codes: View, pieces: View, k: Any, number: int) -> Any:
    byte = build.zext(build.load(pieces.address(I32, k, skip=3 * number)), I64)
    left, mask = (pieces.repeated(_INTEGERS, k, skip=3 * number + field) for field in (1, 2))
    codes.needs(uint8, build.add(byte, I64(1)), COLUMNS, contiguous=2)
    place = build.gep(codes.address(_BYTES), [byte])
    return build.and_(build.shl(build.zext(build.load(place, align=1), _INTEGERS), left), mask)


def _value(build: Any, kind: int, bits: Any, levels: View) -> Any:
    if kind == BRAIN_FLOAT:
        return build.bitcast(bits, _FLOATS)
    if kind == HALF_FLOAT:
        shorts = build.trunc(bits, ir.VectorType(ir.IntType(16), COLUMNS))
        return build.fpext(build.bitcast(shorts, ir.VectorType(ir.HalfType(), COLUMNS)), _FLOATS)
    return _level(build, bits, levels) if kind == LEVEL else build.sitofp(bits, _FLOATS)


def _level(build: Any, bits: Any, table: View) -> Any:
    """Each bit of the code halves the candidates."""
    levels = [table.repeated(_FLOATS, I64(code)) for code in range(16)]
    for bit in range(CODE_SHIFT, CODE_SHIFT + 4):
        is_set = build.icmp_signed("<", build.shl(bits, _all(31 - bit)), _all(0))
        pairs = zip(levels[0::2], levels[1::2], strict=True)
        levels = [build.select(is_set, odd, even) for even, odd in pairs]
    return levels[0]


def _fused(build: Any, first: Any, second: Any, added: Any) -> Any:
    return call(build, f"llvm.fmuladd.v{COLUMNS}f32", _FLOATS, first, second, added)


def _all(value: int) -> Any:
    return _INTEGERS([value] * COLUMNS)
