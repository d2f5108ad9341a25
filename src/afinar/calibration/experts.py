"""A walk's way through one layer's experts, which it reads and runs one at a time.

Each sees the tokens that chose it, from all windows together. One that has fewer tokens than inputs
would be fitted to their accidents, so it borrows from the layer's others, which count for less.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from afinar.calibration.layered import Layered
from afinar.calibration.linear import Linear
from afinar.calibration.lockstep import Lockstep, wait
from afinar.calibration.statistics import Inputs
from afinar.checkpoint.experts import DOWN
from afinar.nn.experts import Routes, finished
from afinar.nn.precision import Compute

Watcher = Callable[[str, Sequence[Tensor]], None]
"""Takes the name of a tensor of a layer's experts; and for each expert, the length of what it adds
to each of its tokens."""

_BORROWED = 0.5
"""What a borrowed token's inputs are multiplied by."""


class _Call(NamedTuple):
    """What one window brings to a layer's experts."""

    x: Tensor
    chosen: Tensor
    weights: Tensor
    result: Tensor
    """Filled while the window waits."""


def stop_at(modules: Iterable[Any]) -> None:
    def forward(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        wait(module, call := _Call(x, chosen, weights, torch.empty_like(x)))
        return call.result

    for module in modules:
        module.forward = partial(forward, module)


class _Batch:
    """The tokens of all the windows that wait at a module."""

    def __init__(self, module: Any, calls: Sequence[_Call], compute: Compute) -> None:
        self._module, self._calls, self._compute = module, calls, compute
        self.x = torch.cat([call.x for call in calls])
        chosen = torch.cat([call.chosen for call in calls])
        weights = torch.cat([call.weights for call in calls])
        self.routes = Routes.of(chosen, weights, module.num_experts).each()
        self._total = torch.zeros_like(self.x)

    def own(self, expert: int) -> Tensor:
        return self.x[self.routes[expert][0]]

    def borrowed(self, expert: int) -> Tensor:
        """From even places among the tokens that did not choose it, up to one for each input."""
        tokens, is_other = self.routes[expert][0], torch.ones_like(self.x[:, 0], dtype=torch.bool)
        others = is_other.index_fill_(0, tokens, False).nonzero()[:, 0]
        count = max(0, min(len(others), self.x.shape[1] - len(tokens)))
        return self.x[others[torch.arange(count) * len(others) // max(count, 1)]]

    def through(self, key: str, expert: int, x: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        """One projection, and whatever the module does after it."""
        if not len(x):
            return x
        weight = self._compute.freeze(torch.cat(list(matrices)))
        y = weight.forward(x.to(self._compute.activations)).float()
        return finished(self._module, key, expert, y)

    def add(self, expert: int, y: Tensor) -> Tensor:
        """Gives the expert's outputs as the router weighs them."""
        tokens, weights = self.routes[expert]
        self._total.index_add_(0, tokens, weighted := y[: len(tokens)] * weights)
        return weighted

    def answer(self) -> None:
        results = self._total.split([len(call.x) for call in self._calls])
        for call, result in zip(self._calls, results, strict=True):
            call.result.copy_(result)


def walk(layered: Layered, run: Lockstep, module: Any) -> Iterator[Linear]:
    compute, stacks = layered.compute, layered.experts[module]
    batch = _Batch(module, run.values, compute)
    matrices = {key: layered.matrices(stack) for key, stack in stacks.items()}
    for expert in range(module.num_experts):
        count = len(own := batch.own(expert))
        x = torch.cat([own, batch.borrowed(expert)])
        for key, stack in stacks.items():
            parts = matrices[key][expert]
            inputs = Inputs([x[:count], _BORROWED * x[count:]], (), compute, parts[0].name, count)
            linears = [
                Linear(name, inputs, stack.transposed, False, read, place)
                for name, place, read in parts
            ]
            yield from linears
            rows = x[:count] if key == DOWN else x
            x = batch.through(key, expert, rows, [each.weight for each in linears])
        if count:
            batch.add(expert, x)
    batch.answer()


def watch(layered: Layered, run: Lockstep, watcher: Watcher | None, module: Any) -> list[Linear]:
    """Run the experts as they are, with no stop."""
    batch = _Batch(module, run.values, layered.compute)
    stacks, lengths = layered.experts[module], []
    matrices = {key: layered.matrices(stack) for key, stack in stacks.items()}
    for expert in range(module.num_experts):
        x = batch.own(expert)
        if len(x):
            for key, stack in stacks.items():
                weights = [matrix.read() for matrix in matrices[key][expert]]
                x = batch.through(key, expert, x, [w.T if stack.transposed else w for w in weights])
            x = batch.add(expert, x)
        lengths.append(x.norm(dim=1))
    batch.answer()
    if watcher:
        watcher(stacks[DOWN].names[0], lengths)
    return []
