"""A block of GPTQ's columns, rounded in turn. calibration/feedback.py has the formulas."""

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline
from afinar.codecs.ggml_tables import nearest
from afinar.codecs.runs import clamped
from afinar.kernels.cpu.launch import arrays, parallel_kernel

_LANES = 128  # rows that are taken at once, across vector lanes


def round_block(
    weights: Tensor,
    wanted: Tensor,
    shares: Tensor,
    terms: Tensor,
    runs: Tensor,
    top: int,
    table: Tensor | None,
) -> Tensor:
    """uint8 codes for contiguous `weights` of [columns, rows], which become their errors.

    `wanted` are the aims before this block's errors. `terms` is [run, scale or offset, row], and
    `runs` has each column's. Tensors on another device come here and go back.
    """
    codes, errors = torch.empty(weights.shape, dtype=torch.uint8), weights.cpu()
    if not weights.is_cpu:
        terms, runs = terms[runs], torch.arange(len(runs))
    levels = None if table is None else table.numpy(force=True)
    own, aims, within, held, places = arrays(errors, wanted, shares, terms, runs)
    _round_block(own, aims, within, held, places, np.float32(top), levels, codes.numpy())
    weights.copy_(errors)
    return codes.to(weights.device)


@inline
def _code_and_level(
    value: np.float32, scale: np.float32, top: np.float32, table: Array | None
) -> tuple[np.float32, np.float32]:
    if table is None:
        code = np.float32(np.rint(clamped(value / scale, np.float32(0), top)))
        return code, code
    return nearest(value, scale, table)


@parallel_kernel
def _round_block(
    weights: Array,
    wanted: Array,
    shares: Array,
    terms: Array,
    runs: Array,
    top: np.float32,
    table: Array | None,
    codes: Array,
) -> None:
    count, height = weights.shape
    for batch in numba.prange(-(-height // _LANES)):
        start = np.int64(batch) * _LANES
        lanes = min(_LANES, height - start)
        aim, errors = np.empty(_LANES, np.float32), np.zeros((count, _LANES), np.float32)
        for j in range(count):
            weight, given, out = weights[j, start:], wanted[j, start:], codes[j, start:]
            scales, offsets = terms[runs[j], 0, start:], terms[runs[j], 1, start:]
            for lane in range(lanes):
                aim[lane] = given[lane]
            for i in range(j):
                share, error = shares[i, j], errors[i]
                for lane in range(lanes):
                    aim[lane] += share * error[lane]
            error = errors[j]
            for lane in range(lanes):
                value = aim[lane] * np.float32(weight[lane] != 0) - offsets[lane]
                aim[lane], level = _code_and_level(value, scales[lane], top, table)
                error[lane] = weight[lane] - (scales[lane] * level + offsets[lane])
            for lane in range(lanes):
                out[lane], weight[lane] = np.int32(aim[lane]), error[lane]
