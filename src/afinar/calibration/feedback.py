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

import numpy as np
import torch
from torch import Tensor

from afinar.calibration.statistics import factor
from afinar.checkpoint import Array
from afinar.codecs.codebook_search import nearest_codes
from afinar.codecs.ggml_codebooks import GROUP
from afinar.codecs.levels import Levels
from afinar.kernels.backends import backend_for
from afinar.kernels.cpu.launch import arrays

SHRINKAGE = 0.25
"""The share of each input's own mean square that is added to it. This weakens the correlations
between inputs, which are less sure than their sizes and differ more between kinds of text."""

_BLOCK = 64  # columns that a kernel rounds, between matrix products that carry their errors on
_SLAB, _GPU_SLAB = 1 << 22, 1 << 26  # weights in work at a time
_FEWEST_ROWS = 128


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
        codes, slab = np.empty((height, width), np.uint8), _SLAB if weight.is_cpu else _GPU_SLAB
        step = max(_FEWEST_ROWS, slab // width)
        runs, undo = self.order // (width // levels.scales.shape[1]), self.order.argsort()
        sweep = self._sweep_groups if levels.codebook else self._sweep
        for rows in (slice(start, start + step) for start in range(0, height, step)):
            terms = np.stack([levels.scales[rows].T, levels.offsets[rows].T], axis=1)
            found = sweep(weight[rows].T[self.order].contiguous(), terms, runs, levels)
            codes[rows] = found.to(undo.device)[undo].T.cpu().numpy()
        return codes

    def _sweep(self, columns: Tensor, terms: Array, runs: Tensor, levels: Levels) -> Tensor:
        """`columns` is [columns, rows], and is overwritten with their errors."""
        codes, rounder = torch.empty_like(columns, dtype=torch.uint8), backend_for(columns)
        held = torch.from_numpy(np.ascontiguousarray(terms)).to(columns.device)
        table = None if levels.table is None else torch.tensor(levels.table, device=columns.device)
        for start in range(0, len(columns), _BLOCK):
            block = slice(start, start + _BLOCK)
            wanted = torch.addmm(columns[block], self.shares[:start, block].T, columns[:start])
            given = wanted, self.shares[block, block], held, runs[block], levels.top, table
            codes[block] = rounder.round_block(columns[block], *given)
        return codes

    def _sweep_groups(self, columns: Tensor, terms: Array, runs: Tensor, levels: Levels) -> Tensor:
        """The same for a codebook, whose search is always on the CPU."""
        assert levels.codebook
        assert self.in_groups
        codes, table = np.empty(columns.shape, np.uint8), levels.codebook.levels()
        run_of = runs.tolist()
        for start in range(0, len(columns), _BLOCK):
            block = slice(start, start + _BLOCK)
            passed_on = (self.shares[:start, block].T @ columns[:start]).cpu()
            own, shares = columns[block].cpu(), self.shares[block, block].cpu()
            costs = self.costs[block].cpu()
            for first in range(0, len(own), GROUP):
                group, scales = slice(first, first + GROUP), terms[run_of[start + first], 0]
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
        return torch.from_numpy(codes)
