"""GPTQ's rounding (Frantar et al. 2022): each column makes up for the errors of those before it.

With H = R·Rᵀ and R upper triangular, an error E = W − Q costs ‖E·R‖², and column j of E·R
involves only the columns of E up to j. So in turn, column j is rounded from

    W[:, j] + Σ_{i<j} E[:, i] · R[i, j] / R[j, j],

which gives the paper's codes without inverting anything.

A codebook rounds a group J of 8 neighbours at once, as in QuIP#'s block LDLQ. Their aim is

    W[:, J] + Σ_{i<J} E[:, i] · R[i, J] · R[J, J]⁻¹,

and missing it costs by R[J, J]·R[J, J]ᵀ, whose diagonal weighs the search for a point.
"""

from dataclasses import dataclass

import numba
import numpy as np
import torch
from torch import Tensor

from afinar.calibration.statistics import factor
from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline
from afinar.codecs.codebook_search import nearest_codes
from afinar.codecs.ggml_codebooks import GROUP
from afinar.codecs.ggml_tables import nearest
from afinar.codecs.levels import Levels
from afinar.codecs.runs import clamped
from afinar.kernels.cpu.launch import arrays, parallel_kernel

SHRINKAGE = 0.25
"""The share of each input's own mean square that is added to it. This weakens the correlations
between inputs, which are less sure than their sizes and differ more between kinds of text."""

_BLOCK = 64  # columns that a kernel rounds, between matrix products that carry their errors on
_LANES = 128  # rows that it takes at once, across vector lanes
_SLAB = 1 << 22  # weights in work at a time


@dataclass(frozen=True)
class Feedback:
    """How errors are passed on, for the weights that share an input."""

    order: Tensor
    """The columns, with the largest inputs first: their errors have the most others to go to."""
    shares: Tensor
    """R[i, j] / R[j, j], in that order."""
    costs: Tensor
    """R[j, j]², in that order: what is left to pay for an error in each column."""
    in_groups: bool
    """Whether the order keeps together the neighbours that a codebook rounds at once."""

    @staticmethod
    def of(hessian: Tensor, in_groups: bool = False) -> "Feedback":
        columns = torch.arange(len(hessian), device=hessian.device)
        columns = columns.view(-1, GROUP if in_groups else 1)
        sizes = hessian.diagonal()[columns].sum(1)
        order = columns[sizes.argsort(descending=True, stable=True)].ravel()
        ordered = hessian[order][:, order]
        ordered.diagonal().mul_(1 + SHRINKAGE)
        upper = factor(ordered)
        pivots = upper.diagonal().clone()
        return Feedback(order, upper.div_(pivots), pivots.square(), in_groups)

    def divide(self, matrix: Tensor) -> Tensor:
        """matrix·H⁻¹, for the damped H."""
        solve, settings = torch.linalg.solve_triangular, {"left": False, "unitriangular": True}
        half = solve(self.shares.T, matrix[:, self.order], upper=False, **settings) / self.costs
        result: Tensor = solve(self.shares, half, upper=True, **settings)
        return result[:, self.order.argsort()]

    def codes(self, weight: Tensor, levels: Levels) -> Array:
        """A uint8 code for each weight. One that is exactly zero keeps the level nearest zero."""
        height, width = weight.shape
        codes, step = np.empty((height, width), np.uint8), max(_LANES, _SLAB // width)
        order = self.order.cpu()
        runs, undo = (order // (width // levels.scales.shape[1])).numpy(), order.argsort().numpy()
        sweep = self._sweep_groups if levels.codebook else self._sweep
        for rows in (slice(start, start + step) for start in range(0, height, step)):
            terms = np.stack([levels.scales[rows].T, levels.offsets[rows].T], axis=1)
            found = sweep(weight[rows].T[self.order].contiguous(), terms, runs, levels)
            codes[rows] = found[undo].T
        return codes

    def _sweep(self, columns: Tensor, terms: Array, runs: Array, levels: Levels) -> Array:
        """`columns` is [columns, rows], and is overwritten with their errors."""
        codes, terms = np.empty(columns.shape, np.uint8), np.ascontiguousarray(terms)
        top, table = np.float32(levels.top), levels.table
        for start in range(0, len(columns), _BLOCK):
            block = slice(start, start + _BLOCK)
            wanted = torch.addmm(columns[block], self.shares[:start, block].T, columns[:start])
            within = self.shares[block, block]
            own, aims, shares = arrays(*(x.cpu() for x in (columns[block], wanted, within)))
            _round_block(own, aims, shares, terms, runs[block], top, table, codes[block])
            columns[block] = torch.from_numpy(own)
        return codes

    def _sweep_groups(self, columns: Tensor, terms: Array, runs: Array, levels: Levels) -> Array:
        assert levels.codebook
        assert self.in_groups
        codes, table = np.empty(columns.shape, np.uint8), levels.codebook.levels()
        for start in range(0, len(columns), _BLOCK):
            block = slice(start, start + _BLOCK)
            passed_on = (self.shares[:start, block].T @ columns[:start]).cpu()
            own, shares = columns[block].cpu(), self.shares[block, block].cpu()
            costs = self.costs[block].cpu()
            for first in range(0, len(own), GROUP):
                group, scales = slice(first, first + GROUP), terms[runs[start + first], 0]
                within = shares[group, group]
                given = torch.addmm(passed_on[group], shares[:first, group].T, own[:first])
                aims, weights = arrays(
                    torch.addmm(own[group], within.inverse().T, given).T.contiguous(),
                    within.square() @ costs[group],
                )
                found = nearest_codes(levels.codebook, aims, weights, scales).T
                codes[block][group] = found
                own[group] -= torch.from_numpy(scales * table[found])
            columns[block] = own
        return codes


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
    """Arrays are [column, row], and `terms` is [run, scale or offset, row]."""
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
