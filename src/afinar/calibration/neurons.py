"""Removing an MLP's neurons so that those which remain can stand in for them.

This is the optimal brain surgeon on whole inputs of the layer that reads the neurons, as in Kurtic,
Frantar and Alistarh, "ZipLM: inference-aware structured pruning of language models" (2023).
"""

import torch
from torch import Tensor

from afinar.calibration.statistics import Inputs, inverse_factor

DAMPING = 0.2
"""Each row of the weight is refitted from a few tokens for each unknown, and would overfit."""

_ROUNDS = 8
"""Two neurons that are alike each look needless until one has gone, so they go a few at a time."""


def refit(weight: Tensor, inputs: Inputs, width: int) -> tuple[Tensor, Tensor]:
    """The `width` inputs to keep, in order, and the weight that does best with only those."""
    # In units of each neuron's own size: a few huge ones would set the damping for all.
    sizes = inputs.squares.sqrt().clamp_min(1e-6 * float(inputs.squares.max().sqrt()) or 1.0)
    upper = inverse_factor(inputs.hessian / sizes / sizes[:, None], DAMPING)
    inverse, fitted = upper.T @ upper, weight * sizes
    kept = torch.arange(len(sizes), device=weight.device)
    for remaining in torch.linspace(len(kept), width, _ROUNDS + 1)[1:].round().int().tolist():
        order = (fitted.square().sum(0) / inverse.diagonal()).argsort(descending=True, stable=True)
        stay, go = order[:remaining].sort().values, order[remaining:]
        coupling = inverse[go][:, stay]
        shift = torch.linalg.solve(inverse[go][:, go], coupling)
        fitted = fitted[:, stay] - fitted[:, go] @ shift
        inverse, kept = inverse[stay][:, stay] - coupling.T @ shift, kept[stay]
    return kept, torch.zeros_like(weight).index_copy_(1, kept, fitted / sizes[kept])
