"""Setting to zero the weights that matter least on the calibration data.

Wanda: Sun, Liu, Bair and Kolter, "A simple and effective pruning approach for large language
models" (2023). SparseGPT: Frantar and Alistarh, "SparseGPT: massive language models can be
accurately pruned in one-shot" (2023). Weights here are float32 [outputs, inputs].
"""

import math

import torch
from torch import Tensor

from afinar.calibration.statistics import Inputs, inverse_factor
from afinar.pruning.targets import Amount, Pattern

_BLOCK = 128
"""SparseGPT chooses among, and batches the corrections of, about this many inputs at once."""


def wanda(weight: Tensor, inputs: Inputs, amount: Amount) -> Tensor:
    """Each output loses the weights for which magnitude times the input's size is least."""
    return weight.masked_fill(_cheapest(weight.abs() * inputs.squares.sqrt(), amount), 0)


def sparsegpt(weight: Tensor, inputs: Inputs, amount: Amount) -> Tensor:
    """Going through the inputs in order, the later weights make up for each one that is removed.

    With Uᵀ·U the inverse Hessian, removing w at input i costs (w / U[i, i])², once w / U[i, i]
    times row i of U has been taken from the rest of its output's weights.
    """
    upper = inverse_factor(inputs.hessian)
    columns = weight.T.clone(memory_format=torch.contiguous_format)
    group = amount.group if isinstance(amount, Pattern) else 1
    step = group * math.ceil(_BLOCK / group)
    for start in range(0, len(columns), step):
        block, later = slice(start, start + step), slice(start + step, None)
        errors = _prune_block(columns[block], upper[block, block], amount)
        columns[later].addmm_(upper[block, later].T, errors, alpha=-1)
    return columns.T


def _prune_block(columns: Tensor, upper: Tensor, amount: Amount) -> Tensor:
    """Prune [inputs, outputs] in place, and give each removed weight over its U[i, i]."""
    pivots = upper.diagonal()[:, None]
    errors = torch.empty_like(columns)
    # A pattern's group is chosen when it is reached, from weights that are corrected so far.
    span = amount.group if isinstance(amount, Pattern) else len(columns)
    for first in range(0, len(columns), span):
        costs = (columns[first : first + span] / pivots[first : first + span]).abs()
        if isinstance(amount, Pattern):
            marks = _cheapest(costs.T, amount).T
        else:
            marks = _cheapest(costs.flatten(), amount).view_as(costs)
        for i, removed in enumerate(marks, first):
            torch.mul(columns[i] / pivots[i], removed, out=errors[i])
            columns[i].masked_fill_(removed, 0)
            columns[i + 1 :].addr_(upper[i, i + 1 :], errors[i], alpha=-1)
    return errors


def _cheapest(costs: Tensor, amount: Amount) -> Tensor:
    """True for the cheapest entries along the last axis, or in each of a pattern's groups."""
    if isinstance(amount, Pattern):
        groups, count = costs.unflatten(-1, (-1, amount.group)), amount.group - amount.kept
    else:
        groups, count = costs, round(amount * costs.shape[-1])
    places = groups.topk(count, largest=False, sorted=False).indices
    marks = torch.zeros(groups.shape, dtype=torch.bool, device=costs.device)
    return marks.scatter_(-1, places, True).view(costs.shape)


METHODS = {"wanda": wanda, "sparsegpt": sparsegpt}
