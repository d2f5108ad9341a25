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
from afinar.quantization.budget import INPUT_BLOCKS, Sensitivity, Use

_TOKENS = 2048  # a tenth off in a sensitivity is only a fourteenth of a bit
_PASS_TOKENS = 512
_ROUNDING = 1 / (12 * 127**2)
"""The mean squared error of 8-bit values, as a share of the square of their block's largest."""


def sensitivities(model: Checkpoint, calibration: Calibration) -> dict[str, list[Sensitivity]]:
    """For each linear layer and the embedding. A tied embedding has two: one as the head."""
    layered = Layered(model, calibration.compute)
    embedding, *layers = layered.stages
    sums = {linear: _Sums("layer") for linear in layered.linears}
    sums |= {embedding: _Sums("lookup"), layered.head: _Sums("head")}
    embedding.register_forward_hook(sums[embedding].on_lookup)
    for linear in layered.linears:
        linear.register_forward_pre_hook(sums[linear].on_input)
        linear.register_full_backward_hook(sums[linear].on_gradient)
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

    found = defaultdict(list)
    for module, own in sums.items():
        name = layered.weight_name(module)
        if not all(total.isfinite().all() for total in own.totals):
            raise InputError(f"The gradients at {name} overflow on the calibration data.")
        found[name].append(own.sensitivity(sum(map(len, passes))))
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
    """Hooks for one module, and what they have added up: by row, by column, and for its inputs."""

    def __init__(self, use: Use) -> None:
        self.use = use
        self.totals: list[Tensor] = []
        self._input = torch.empty(0)

    def on_input(self, _: Module, given: tuple[Tensor]) -> None:
        if torch.is_grad_enabled():
            self._input = given[0].detach().flatten(0, -2)

    def on_gradient(self, _: Module, of_inputs: Any, of_outputs: Any) -> None:
        x, self._input = self._input, torch.empty(0)
        g, dx = (gradients[0].flatten(0, -2).square() for gradients in (of_outputs, of_inputs))
        roundings = torch.stack([_rounding_cost(x, dx, length) for length in INPUT_BLOCKS])
        # Error feedback cancels what the inputs have in common. The first token's may be huge.
        x = (x - x[1:].sum(0) / len(x)).square_()
        self._add(x.sum(1) @ g, g.sum(1) @ x, roundings)

    def on_lookup(self, table: Any, given: tuple[Tensor], output: Tensor) -> Tensor:
        """A lookup is a linear layer across the table, whose input is 1 for one token."""

        def on_gradient(gradient: Tensor) -> None:
            g = gradient.flatten(0, -2).square() * getattr(table, "embed_scale", 1) ** 2
            rows = g.new_zeros(table.num_embeddings).index_add_(0, given[0].flatten(), g.sum(1))
            self._add(rows, g.sum(0), g.new_zeros(len(INPUT_BLOCKS)))

        output.requires_grad_().register_hook(on_gradient)
        return output

    def sensitivity(self, tokens: int) -> Sensitivity:
        rows, columns, roundings = (total.cpu().numpy() / (2 * tokens) for total in self.totals)
        by_block = dict(zip(INPUT_BLOCKS, roundings.tolist(), strict=True))
        return Sensitivity(self.use, rows, columns, by_block)

    def _add(self, *terms: Tensor) -> None:
        earlier = self.totals or [0] * len(terms)
        self.totals = [term + total for term, total in zip(terms, earlier, strict=True)]


def _rounding_cost(x: Tensor, squared_gradient: Tensor, length: int) -> Tensor:
    if x.shape[1] % length:  # then no type with such blocks fits the weight
        return x.new_zeros(())
    largest = x.abs().unflatten(1, (-1, length)).amax(2)
    return (largest.square() * squared_gradient.unflatten(1, (-1, length)).sum(2)).sum() * _ROUNDING
