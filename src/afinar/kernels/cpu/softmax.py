"""The causal softmax of a block of scores, and its gradient, for kernels to call.

Attention's rows are short, so Numba's own loops would spend most of their time starting and ending.
Row i sees its first `before` + i + 1 scores; the others get a weight of zero.
"""

from typing import Any

from llvmlite import ir
from numba import float32

from afinar.kernels.cpu.emitting import I32, View, call, carried, emitted, loop, repeated
from afinar.kernels.cpu.launch import EXP2_FLOOR, EXP2_SERIES
from afinar.kernels.cpu.tiles import COLUMNS

_FLOAT = ir.FloatType()
_FLOATS, _INTEGERS = ir.VectorType(_FLOAT, COLUMNS), ir.VectorType(I32, COLUMNS)


@emitted
def exponentiate(
    build: Any, scores: View, before: Any, log2_base: Any, tops: View, sums: View
) -> None:
    """Turn each score into base^(score − its row's top), and give each row's top and sum."""
    scores.needs(float32, *scores.shape, multiple=COLUMNS)
    scores.needs(float32, scores.shape[0], 1)  # where the search for the top begins
    tops.needs(float32, scores.shape[0], contiguous=0)
    sums.needs(float32, scores.shape[0], contiguous=0)
    with loop(build, scores.shape[0], 1) as row:

        def larger(top: dict[str, Any], column: Any) -> dict[str, Any]:
            x = scores.vector(_FLOATS, row, column)
            x = build.select(_seen(build, before, row, column), x, top["of row"])
            return {"of row": _maximum(build, x, top["of row"])}

        first = {"of row": scores.repeated(_FLOATS, row)}
        top = carried(build, first, scores.shape[1], COLUMNS, larger)["of row"]
        top = _folded(build, top, lambda a, b: _maximum(build, a, b))

        def weigh(total: dict[str, Any], column: Any) -> dict[str, Any]:
            x = build.fsub(scores.vector(_FLOATS, row, column), top)
            x = build.fmul(x, repeated(build, log2_base, _FLOATS))
            weights = _weigh(build, scores, before, row, column, x)
            return {"of row": build.fadd(total["of row"], weights)}

        total = carried(build, {"of row": _FLOATS(None)}, scores.shape[1], COLUMNS, weigh)["of row"]
        for results, lanes in ((tops, top), (sums, _folded(build, total, build.fadd))):
            build.store(build.extract_element(lanes, I32(0)), results.address(_FLOAT, row))


@emitted
def differentiate(
    build: Any, scores: View, gradients: View, before: Any, log_sums: View, offsets: View
) -> None:
    """Turn base-2 scores into weights, and the weights' gradients into the scores'."""
    scores.needs(float32, *scores.shape, multiple=COLUMNS)
    gradients.needs(float32, *scores.shape)
    log_sums.needs(float32, scores.shape[0], contiguous=0)
    offsets.needs(float32, scores.shape[0], contiguous=0)
    with loop(build, scores.shape[0], 1) as row:
        level, offset = log_sums.repeated(_FLOATS, row), offsets.repeated(_FLOATS, row)
        with loop(build, scores.shape[1], COLUMNS) as column:
            x = build.fsub(scores.vector(_FLOATS, row, column), level)
            weights = _weigh(build, scores, before, row, column, x)
            gradient = build.fsub(gradients.vector(_FLOATS, row, column), offset)
            place = gradients.address(_FLOATS, row, column)
            build.store(build.fmul(weights, gradient), place, align=4)


def _weigh(build: Any, scores: View, before: Any, row: Any, column: Any, x: Any) -> Any:
    """Replace one vector of scores by 2ˣ, and return that."""
    weights = build.select(_seen(build, before, row, column), _exp2(build, x), _FLOATS(None))
    build.store(weights, scores.address(_FLOATS, row, column), align=4)
    return weights


def _seen(build: Any, before: Any, row: Any, column: Any) -> Any:
    last = build.trunc(build.sub(build.add(before, row), column), I32)
    return build.icmp_signed(
        "<=", _INTEGERS(list(range(COLUMNS))), repeated(build, last, _INTEGERS)
    )


def _exp2(build: Any, x: Any) -> Any:
    """`cpu.exp2` on a vector."""
    x = _maximum(build, _FLOATS([float(EXP2_FLOOR)] * COLUMNS), x)
    whole = call(build, f"llvm.rint.v{COLUMNS}f32", _FLOATS, x)
    series, *rest = (_FLOATS([float(coefficient)] * COLUMNS) for coefficient in EXP2_SERIES)
    for coefficient in rest:
        terms = series, build.fsub(x, whole), coefficient
        series = call(build, f"llvm.fmuladd.v{COLUMNS}f32", _FLOATS, *terms)
    exponent = build.add(build.fptosi(whole, _INTEGERS), _INTEGERS([127] * COLUMNS))
    return build.fmul(
        series, build.bitcast(build.shl(exponent, _INTEGERS([23] * COLUMNS)), _FLOATS)
    )


def _maximum(build: Any, first: Any, second: Any) -> Any:
    """The second, if either is NaN."""
    return build.select(build.fcmp_ordered(">", first, second), first, second)


def _folded(build: Any, lanes: Any, combine: Any) -> Any:
    """All lanes combined, in each lane."""
    for bit in (1 << level for level in range(COLUMNS.bit_length() - 1)):
        partners = _INTEGERS([lane ^ bit for lane in range(COLUMNS)])
        lanes = combine(lanes, build.shuffle_vector(lanes, lanes, partners))
    return lanes
