"""How much a model's predictions suffer from errors in each of its weights.

To second order, the KL divergence that an error E in a linear layer causes is half the mean of
(g·E·x)², where x is the layer's input and g its output's gradient, for the log-likelihood of tokens
drawn from the model's own predictions. Rounding errors are independent, which leaves
Σ mean(g[i]²·x[j]²)·E[i, j]². That matrix is kept as its sums by row and by column.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from afinar import progress
from afinar.calibration.layered import Layered
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.heap import keeping_freed_memory
from afinar.errors import InputError
from afinar.quantization.budget import Sensitivity, Use

_TOKENS = 2048  # a tenth off in a sensitivity is only a fourteenth of a bit
_PASS_TOKENS = 512


def sensitivities(model: Checkpoint, calibration: Calibration) -> dict[str, list[Sensitivity]]:
    """For each linear layer and the embedding. A tied embedding has two: one as the head."""
    layered = Layered(model, calibration.compute)
    embedding, *layers = layered.stages
    sums = {linear: _Sums("layer") for linear in layered.linears}
    sums |= {embedding: _Sums("lookup"), layered.head: _Sums("head")}
    embedding.register_forward_hook(sums[embedding].on_lookup)
    for linear in layered.linears:
        linear.register_forward_hook(sums[linear].on_product)
    for table in (embedding, layered.head):
        table.register_forward_pre_hook(lambda module, _: layered.load(module))
    for layer in layers:
        layer.forward = partial(_run_twice, layered, layer, layer.forward)

    passes = _passes(calibration)
    generator = torch.Generator().manual_seed(0)
    with (
        keeping_freed_memory(),
        torch.enable_grad(),
        progress.task("Measuring sensitivity", len(passes), "passes") as task,
    ):
        for tokens in passes:
            _backpropagate(layered.run(tokens), generator)
            task.advance()

    found, count = defaultdict(list), sum(map(len, passes))
    for module, own in sums.items():
        name = layered.weight_name(module)
        if not own.rows.sum().isfinite():
            raise InputError(f"The gradients at {name} overflow on the calibration data.")
        rows, columns = (total.numpy() / (2 * count) for total in (own.rows, own.columns))
        found[name].append(Sensitivity(own.use, rows, columns))
    return dict(found)


def _passes(calibration: Calibration) -> list[Tensor]:
    """Each pass reads every weight twice, so short windows are joined."""
    windows = calibration.windows
    step = max(1, calibration.tokens // _TOKENS)
    length = min(_PASS_TOKENS, calibration.length)
    return list(torch.cat(list(windows[::step]))[:_TOKENS].split(length))


def _run_twice(layered: Layered, layer: Module, forward: Any, *given: Any, **named: Any) -> Any:
    """Keep only the layer's input, and read its weights again for the backward pass."""

    def run(hidden: Tensor) -> Any:
        layered.load(layer)
        return forward(hidden, *given[1:], **named)

    return checkpoint(run, given[0], use_reentrant=True)


def _backpropagate(logits: Tensor, generator: torch.Generator) -> None:
    gradient = logits.detach().softmax(-1)
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    drawn = torch.searchsorted(gradient.cumsum(-1), draws).clamp_(max=logits.shape[1] - 1)
    logits.backward(gradient.scatter_add_(1, drawn, -torch.ones_like(draws)))


class _Sums:
    """Forward hooks for one module, and what its gradients have added up to."""

    def __init__(self, use: Use) -> None:
        self.use = use
        self.rows = self.columns = torch.zeros(())

    def on_product(self, _: Module, given: tuple[Tensor], output: Tensor) -> None:
        def on_gradient(gradient: Tensor) -> None:
            x, g = given[0].detach().flatten(0, -2), gradient.flatten(0, -2).square()
            # Error feedback cancels what the inputs have in common. The first token's may be huge.
            x = (x - x[1:].sum(0) / len(x)).square_()
            self._add(x.sum(1) @ g, g.sum(1) @ x)

        if output.requires_grad:
            output.register_hook(on_gradient)

    def on_lookup(self, table: Any, given: tuple[Tensor], output: Tensor) -> None:
        """A lookup is a linear layer across the table, whose input is 1 for one token."""

        def on_gradient(gradient: Tensor) -> None:
            g = gradient.flatten(0, -2).square() * getattr(table, "embed_scale", 1) ** 2
            rows = g.new_zeros(table.num_embeddings).index_add_(0, given[0].flatten(), g.sum(1))
            self._add(rows, g.sum(0))

        output.requires_grad_().register_hook(on_gradient)

    def _add(self, rows: Tensor, columns: Tensor) -> None:
        self.rows, self.columns = self.rows + rows.cpu(), self.columns + columns.cpu()
