"""The innermost loops of our matrix products, written in LLVM's own language.

A fast product keeps a tile of its output in vector registers while it sums, and Numba's vectoriser
cannot be led to do that. Each function here is called from a kernel, on views whose corner is the
tile's. Nothing is checked: a tile is COLUMNS wide, and only `left` may have a last stride of more
than one element.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline

COLUMNS = 16
INT16_ROWS = 5  # 10 of AVX2's 16 registers hold sums; with 12 they spill
_FLOAT_ROWS = 4

_I32 = ir.IntType(32)
_INTEGERS, _FLOATS = ir.VectorType(_I32, 8), ir.VectorType(ir.FloatType(), 8)
_SHORTS = ir.VectorType(ir.IntType(16), 16)
_HALVES = range(0, COLUMNS, 8)

_Tile = dict[tuple[int, int], Any]
"""A vector for each row and half."""


class _View:
    """Emits the loads and stores of one array."""

    def __init__(self, context: Any, build: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, build, value)
        self.build, self.data = build, array.data
        self.shape = cgutils.unpack_tuple(build, array.shape)
        self.strides = cgutils.unpack_tuple(build, array.strides)

    def address(self, kind: Any, *index: Any) -> Any:
        offset = self.strides[0].type(0)
        for place, stride in zip(index, self.strides, strict=True):
            place = stride.type(place) if isinstance(place, int) else place
            offset = self.build.add(offset, self.build.mul(place, stride))
        start = self.build.bitcast(self.data, cgutils.voidptr_t)
        return self.build.bitcast(self.build.gep(start, [offset]), kind.as_pointer())

    def vector(self, kind: Any, *index: Any) -> Any:
        return self.build.load(self.address(kind, *index), align=4)

    def repeated(self, kind: Any, *index: Any) -> Any:
        value = self.build.load(self.address(kind.element, *index))
        one = self.build.insert_element(kind(None), value, _I32(0))
        return self.build.shuffle_vector(one, one, _INTEGERS(None))


def _call(build: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return build.call(cgutils.get_or_insert_function(build.module, kind, name), arguments)


def _sum_products(
    left: _View, rows: list[Any], right: _View, kind: Any, step: Callable[[Any, Any, Any], Any]
) -> _Tile:
    """The loop along the depth. `step` adds one product of two vectors to a running sum."""
    build = left.build
    sums = {
        (row, half): cgutils.alloca_once_value(build, kind(None))
        for row in range(len(rows))
        for half in _HALVES
    }
    with cgutils.for_range(build, left.shape[1]) as loop:
        across = {half: right.vector(kind, loop.index, half) for half in _HALVES}
        for row, source in enumerate(rows):
            value = left.repeated(kind, source, loop.index)
            for half in _HALVES:
                total = sums[row, half]
                build.store(step(value, across[half], build.load(total)), total)
    return {place: build.load(total) for place, total in sums.items()}


def _store(tile: _Tile, out: _View, rows: list[Any], add: Any) -> None:
    """Every load comes before any store, so a row that is listed twice is added to once."""
    build = out.build
    with build.if_else(add) as branches:
        for adding, branch in zip((True, False), branches, strict=True):
            with branch:
                values = [
                    build.fadd(value, out.vector(_FLOATS, rows[row], half)) if adding else value
                    for (row, half), value in tile.items()
                ]
                for (row, half), value in zip(tile, values, strict=True):
                    build.store(value, out.address(_FLOATS, rows[row], half), align=4)


def _views(context: Any, build: Any, signature: Any, arguments: Any) -> list[_View]:
    """Of all arguments but the last."""
    pairs = zip(signature.args[:-1], arguments, strict=False)
    return [_View(context, build, kind, value) for kind, value in pairs]


def _emit_float_tile(context: Any, build: Any, signature: Any, arguments: Any) -> None:
    left, right, out = _views(context, build, signature, arguments)
    last = build.sub(left.shape[0], left.shape[0].type(1))
    # At the lower edge the last row stands in for those that do not exist.
    rows = [
        _call(build, "llvm.smin.i64", last.type, last, last.type(r)) for r in range(_FLOAT_ROWS)
    ]

    def step(*operands: Any) -> Any:
        return _call(build, "llvm.fmuladd.v8f32", _FLOATS, *operands)

    _store(_sum_products(left, rows, right, _FLOATS, step), out, rows, arguments[-1])


def _emit_int16_tile(context: Any, build: Any, signature: Any, arguments: Any) -> None:
    left, row_scales, right, column_scales, out = _views(context, build, signature, arguments)
    rows = list(range(INT16_ROWS))
    for row in rows:  # the output is cold, and can arrive while the sums are made
        hint = map(_I32, (1, 3, 1))  # for writing, to the nearest cache, as data
        _call(build, "llvm.prefetch.p0", ir.VoidType(), out.address(_FLOATS, row, 0), *hint)

    def step(first: Any, second: Any, total: Any) -> Any:
        pairs = (build.bitcast(vector, _SHORTS) for vector in (first, second))
        return build.add(total, _call(build, "llvm.x86.avx2.pmadd.wd", _INTEGERS, *pairs))

    tile = _sum_products(left, rows, right, _INTEGERS, step)
    for (row, half), total in tile.items():
        scaled = build.fmul(build.sitofp(total, _FLOATS), row_scales.repeated(_FLOATS, row))
        tile[row, half] = build.fmul(scaled, column_scales.vector(_FLOATS, half))
    _store(tile, out, rows, arguments[-1])


def _type_float_tile(_: Any, left: Any, right: Any, out: Any, add: Any) -> Any:
    return numba.void(left, right, out, numba.boolean), _emit_float_tile


def _type_int16_tile(
    _: Any, left: Any, row_scales: Any, right: Any, column_scales: Any, out: Any, add: Any
) -> Any:
    return numba.void(left, row_scales, right, column_scales, out, numba.boolean), _emit_int16_tile


_float_tile: Any = intrinsic(_type_float_tile)

int16_tile: Any = intrinsic(_type_int16_tile)
"""Sets or adds to a tile, from int16 pairs viewed as int32 and each factor's scales."""


@inline
def multiply(left: Array, right: Array, out: Array, add: bool) -> None:
    """out = left·right, or out += left·right, in float32 on one thread, for small matrices."""
    for column in range(0, out.shape[1], COLUMNS):
        for row in range(0, len(left), _FLOAT_ROWS):
            _float_tile(left[row:], right[:, column:], out[row:, column:], add)
