"""cpu/rounding.py with a block's aims in registers, for a few rows in each program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afinar.kernels.gpu.launch import launch

_ROWS = 32


def round_block(
    weights: Tensor,
    wanted: Tensor,
    shares: Tensor,
    terms: Tensor,
    runs: Tensor,
    top: int,
    table: Tensor | None,
) -> Tensor:
    codes, (count, height) = torch.empty_like(weights, dtype=torch.uint8), weights.shape
    inputs = (x.contiguous() for x in (wanted, shares, terms, runs))
    sizes = count, height, float(top), triton.next_power_of_2(count), _ROWS
    launch(_round, (triton.cdiv(height, _ROWS),), weights, *inputs, table, codes, *sizes)
    return codes


@triton.jit(do_not_specialize=["count", "height"])
def _round(
    weights, wanted, shares, terms, runs, table, codes, count, height, top,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    inside = rows < height
    places = columns[:, None] * height + rows[None, :]
    aims = tl.load(wanted + places, (columns < count)[:, None] & inside[None, :], 0.0)
    for j in range(count):
        weight = tl.load(weights + j * height + rows, inside, 0.0)
        own = terms + 2 * tl.load(runs + j) * height + rows
        scale, offset = tl.load(own, inside, 1.0), tl.load(own + height, inside, 0.0)
        aim = tl.sum(tl.where(columns[:, None] == j, aims, 0.0), 0)
        value = tl.where(weight != 0, aim, 0.0) - offset
        if table is None:
            ratio = tl.where(scale != 0, value / tl.where(scale != 0, scale, 1.0), 0.0)
            code = tl.floor(tl.clamp(ratio, 0.0, top) + 0.5)
            level = code
        else:
            levels = tl.load(table + tl.arange(0, 16))
            code = tl.argmin(tl.abs(levels[:, None] * scale[None, :] - value[None, :]), 0)
            level = tl.load(table + code)
        error = weight - (scale * level + offset)
        tl.debug_barrier()  # threads that hold the same row must all have read its weight
        tl.store(weights + j * height + rows, error, inside)
        tl.store(codes + j * height + rows, code.to(tl.uint8), inside)
        aims += (
            tl.load(shares + j * count + columns, columns < count, 0.0)[:, None] * error[None, :]
        )
