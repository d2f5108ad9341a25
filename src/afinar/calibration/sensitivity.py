"""How much a model's predictions suffer from errors in each of its weights.

To second order, the KL divergence that an error E in a linear layer causes is half the mean of
(g·E·x)², where x is the layer's input and g its output's gradient, for the log-likelihood of tokens
drawn from the model's own predictions. Rounding errors are independent, which leaves
Σ mean(g[i]²·x[j]²)·E[i, j]². That matrix is kept as its sums by row and by column.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from afinar import progress
from afinar.autograd.lora import linear as frozen_linear
from afinar.calibration.layered import Layered, Matrix
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.heap import keeping_freed_memory
from afinar.errors import InputError
from afinar.nn.experts import run_experts
from afinar.quantization.budget import Sensitivity, Use

_TOKENS = 2048  # a tenth off in a sensitivity is only a fourteenth of a bit
_PASS_TOKENS = 512


def sensitivities(model: Checkpoint, calibration: Calibration) -> dict[str, list[Sensitivity]]:
    """For each linear layer, expert and embedding. A tied one has two: one as the head."""
    layered = Layered(model, calibration.compute)
    embedding, *layers = layered.stages
    sums = {linear: _Sums("layer") for linear in layered.linears}
    sums |= {embedding: _Sums("lookup"), layered.head: _Sums("head")}
    embedding.register_forward_hook(sums[embedding].on_lookup)
    for linear in layered.linears:
        linear.register_forward_hook(sums[linear].on_product)
    experts = [_Experts(layered, module) for module in layered.experts]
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

    def mean(name: str, own: _Sums) -> Sensitivity:
        if not own.rows.sum().isfinite():
            raise InputError(f"The gradients at {name} overflow on the calibration data.")
        rows, columns = (total.numpy() / (2 * count) for total in (own.rows, own.columns))
        return Sensitivity(own.use, rows, columns)

    found, stacks, count = defaultdict(list), defaultdict(list), sum(map(len, passes))
    for module, own in sums.items():
        name = layered.weight_name(module)
        found[name].append(mean(name, own))
    for weight in (weight for each in experts for weight in each.weights()):
        stacks[weight.matrix.name].append(mean(weight.matrix.name, weight.sums))
    return found | {name: [Sensitivity.of_stack(own)] for name, own in stacks.items()}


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

    def __init__(self, use: Use, rows: int = 1, columns: int = 1) -> None:
        """The sizes matter only where no token may come."""
        self.use, self.rows, self.columns = use, torch.zeros(rows), torch.zeros(columns)

    def on_product(self, _: object, given: tuple[Tensor], output: Tensor) -> None:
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


@dataclass(frozen=True)
class _Unheld:
    """A `Frozen` weight that is read for each product, so that the tape holds no expert."""

    matrix: Matrix
    transposed: bool
    outputs: int
    sums: _Sums

    def forward(self, x: Tensor) -> Tensor:
        return x @ (self.matrix.read() if self.transposed else self.matrix.read().T)

    def backward(self, grad: Tensor) -> Tensor:
        return grad @ (self.matrix.read().T if self.transposed else self.matrix.read())


class _Experts:
    """Runs a module's experts in its place, with sums for each of their matrices."""

    def __init__(self, layered: Layered, module: Any) -> None:
        self._weights: dict[str, list[list[_Unheld]]] = {}
        for key, stack in layered.experts[module].items():
            self._weights[key], (_, outputs, inputs) = [], stack.shape
            for own in layered.matrices(stack):
                height = outputs // len(own)
                sums = partial(_Sums, "layer", height, inputs)
                unheld = [_Unheld(matrix, stack.transposed, height, sums()) for matrix in own]
                self._weights[key].append(unheld)
        products = {key: partial(self._product, key) for key in self._weights}
        module.forward = partial(run_experts, module, products)

    def _product(self, key: str, expert: int, x: Tensor) -> Tensor:
        results = [frozen_linear(x, weight) for weight in self._weights[key][expert]]
        for weight, y in zip(self._weights[key][expert], results, strict=True):
            weight.sums.on_product(None, (x,), y)
        return torch.cat(results, 1)

    def weights(self) -> Iterator[_Unheld]:
        return (weight for stack in self._weights.values() for own in stack for weight in own)
