"""Matrix products in 16-bit integers, for x86 processors with AVX2 and nothing newer.

Those have no bfloat16 arithmetic, but multiply 16-bit integers 1.6 times as fast as float32, and
neither torch nor NumPy has such a product. Each row of the left factor and column of the right
is scaled to a length of at most √(2³¹), so by Cauchy-Schwarz no int32 sum can overflow. The
result's relative error is about 3e-4, an eighth of bfloat16's.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from afinar.autograd.cpu import parallel_kernel
from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import bits_of, float_of

_ROWS, _COLUMNS = 5, 16  # a tile of the output: 10 of the 16 vector registers
_BLOCK_BYTES = 200_000  # of the left factor stay in the L2 cache while the right one streams by
_DEEPEST = 1536  # longer sums are cut into segments, which keeps their precision and cache use
_LENGTH = 46300  # √(2³¹) less the √(_DEEPEST)/2 that rounding can add


def is_fastest() -> bool:
    """With AVX-512, float32 is as fast. Elsewhere the instruction does not exist."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


class Int16:
    """A `Frozen` float32 weight, packed once for each direction."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = weight.shape
        self._by_output = _pack(weight.contiguous().numpy())
        self._by_input = _pack(weight.T.contiguous().numpy())

    def forward(self, x: Tensor) -> Tensor:
        return _multiply(x, self._by_output, self.inputs, self.outputs)

    def backward(self, grad: Tensor) -> Tensor:
        return _multiply(grad, self._by_input, self.outputs, self.inputs)


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _quantize(rows: Array, multiple: int) -> tuple[Array, Array]:
    """Codes [segments, rows, depth] and scales [segments, rows], with zeros as padding."""
    segments = -(-rows.shape[1] // _DEEPEST)
    depth = _rounded_up(-(-rows.shape[1] // segments), 2)
    codes = np.empty((segments, _rounded_up(len(rows), multiple), depth), np.int16)
    scales = np.empty(codes.shape[:2], np.float32)
    codes[:, len(rows) :] = scales[:, len(rows) :] = 0
    _quantize_rows(rows, codes, scales)
    return codes, scales


def _pack(columns: Array) -> tuple[Array, Array]:
    """Panels [segments, panels, depth / 2, 16] of pairs of codes, in the order they are read."""
    codes, scales = _quantize(columns, _COLUMNS)
    pairs = codes.view(np.int32).reshape(len(codes), -1, _COLUMNS, codes.shape[2] // 2)
    # torch aligns its buffers to cache lines, and NumPy does not.
    return torch.from_numpy(pairs).transpose(2, 3).contiguous().numpy(), scales


def _multiply(left: Tensor, right: tuple[Array, Array], depth: int, width: int) -> Tensor:
    if left.shape[1:] != (depth,):
        raise ValueError(f"cannot multiply {list(left.shape)} by {[depth, width]}")
    codes, scales = _quantize(left.detach().contiguous().numpy(), _ROWS)
    out = torch.empty(codes.shape[1], right[1].shape[1], dtype=torch.float32)
    _product(codes.view(np.int32), scales, *right, out.numpy())
    return out[: len(left), :width].detach()


@parallel_kernel
def _quantize_rows(rows: Array, codes: Array, scales: Array) -> None:
    segments, _, depth = codes.shape
    for row in numba.prange(len(rows)):
        for segment in range(segments):
            values, out = rows[row, segment * depth : (segment + 1) * depth], codes[segment, row]
            top = np.uint32(0)
            for i in range(values.size):
                top = max(top, np.uint32(bits_of(values[i]) & 0x7FFFFFFF))
            largest = max(float_of(top), np.float32(1e-30))
            shrink, squares = np.float32(1) / largest, np.float32(0)
            for i in range(values.size):  # relative to the largest, so that no square underflows
                squares += (values[i] * shrink) ** 2
            steps = min(np.float32(_LENGTH) / np.sqrt(squares), np.float32(32767))
            gain = steps * shrink
            for i in range(values.size):
                out[i] = np.int32(np.rint(values[i] * gain))
            out[values.size :] = 0
            scales[segment, row] = float_of(top) / steps  # NaN and infinity pass through this


@parallel_kernel
def _product(
    left: Array, left_scales: Array, right: Array, right_scales: Array, out: Array
) -> None:
    segments, panels = right.shape[:2]
    height, width = out.shape
    blocks = -(-left[0].nbytes // _BLOCK_BYTES)
    block = -(-height // (blocks * _ROWS)) * _ROWS
    for segment in range(segments):
        for job in numba.prange(blocks * panels):
            first, panel = np.int64(job) // panels * block, np.int64(job) % panels
            column = panel * _COLUMNS
            for row in range(first, min(first + block, height), _ROWS):
                _tile(  # type: ignore[call-arg]  # Numba supplies the first argument
                    left[segment, row],
                    left_scales[segment, row:],
                    right[segment, panel],
                    right_scales[segment, column:],
                    out[row, column:],
                    width,
                    segment > 0,
                )


@intrinsic
def _tile(
    _: Any, left: Any, left_scales: Any, panel: Any, scales: Any, out: Any, width: Any, add: Any
) -> Any:
    """Sets, or adds to, one 5 × 16 tile of the output. Each array marks where its data starts."""
    return numba.void(left, left_scales, panel, scales, out, width, add), _emit_tile


def _emit_tile(context: Any, build: Any, signature: Any, arguments: Any) -> None:
    """The tile's LLVM code: Numba's vectoriser cannot be led to keep a tile in registers."""
    left, left_scales, panel, scales, out = (
        context.make_array(kind)(context, build, value)
        for kind, value in zip(signature.args[:5], arguments, strict=False)
    )
    width, add = arguments[5:]
    pairs = left.nitems
    integers, floats = ir.VectorType(ir.IntType(32), 8), ir.VectorType(ir.FloatType(), 8)
    shorts = ir.VectorType(ir.IntType(16), 16)
    multiply_pairs = cgutils.get_or_insert_function(
        build.module, ir.FunctionType(integers, [shorts, shorts]), "llvm.x86.avx2.pmadd.wd"
    )
    prefetch = cgutils.get_or_insert_function(
        build.module,
        ir.FunctionType(ir.VoidType(), [out.data.type, *[ir.IntType(32)] * 3]),
        "llvm.prefetch.p0",
    )

    def address(array: Any, row: Any, stride: Any, offset: Any) -> Any:
        row, stride, offset = (
            pairs.type(n) if isinstance(n, int) else n for n in (row, stride, offset)
        )
        return build.gep(array.data, [build.add(build.mul(row, stride), offset)])

    def vector(pointer: Any, kind: Any) -> Any:
        return build.load(build.bitcast(pointer, kind.as_pointer()), align=4)

    def repeated(pointer: Any, kind: Any) -> Any:
        one = build.insert_element(kind(None), build.load(pointer), ir.IntType(32)(0))
        return build.shuffle_vector(one, one, integers(None))

    halves = range(0, _COLUMNS, 8)
    sums = {
        (row, half): cgutils.alloca_once_value(build, integers(None))
        for row in range(_ROWS)
        for half in halves
    }
    for row in range(_ROWS):  # the output is cold, and can arrive while the sums are made
        build.call(prefetch, [address(out, row, width, 0), *map(ir.IntType(32), (1, 3, 1))])
    with cgutils.for_range(build, pairs) as loop:
        right = {
            half: vector(address(panel, loop.index, _COLUMNS, half), shorts) for half in halves
        }
        for row in range(_ROWS):
            pair = build.bitcast(repeated(address(left, row, pairs, loop.index), integers), shorts)
            for half in halves:
                product = build.call(multiply_pairs, [pair, right[half]])
                build.store(build.add(build.load(sums[row, half]), product), sums[row, half])

    with build.if_else(add) as branches:
        for adding, branch in zip((True, False), branches, strict=True):
            with branch:
                for (row, half), total in sums.items():
                    value = build.sitofp(build.load(total), floats)
                    value = build.fmul(value, repeated(address(left_scales, 0, 0, row), floats))
                    value = build.fmul(value, vector(address(scales, 0, 0, half), floats))
                    place = address(out, row, width, half)
                    if adding:
                        value = build.fadd(value, vector(place, floats))
                    build.store(value, build.bitcast(place, floats.as_pointer()), align=4)
