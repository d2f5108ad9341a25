"""Going on from GPTQ: each decoder layer in turn learns to give the original layer's outputs.

GPTQ fits one matrix at a time, to its own outputs. Here a layer's matrices are fitted together, and
through its attention and activation, so each can make up for the others and for earlier layers.
"""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from afinar import checkpoint, progress
from afinar.calibration import gptq
from afinar.calibration.journal import Parts
from afinar.calibration.layered import Layered
from afinar.calibration.learnt_rounding import LearntMatrix
from afinar.calibration.memory import check_memory
from afinar.calibration.unchained import Unchained
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.heap import keeping_freed_memory
from afinar.checkpoint.views import regrouped, transposed
from afinar.codecs import schemes
from afinar.codecs.ggml import BlockType
from afinar.codecs.integer_grid import Grid
from afinar.errors import InputError
from afinar.nn.experts import expert_layers
from afinar.nn.loading import skeleton_of
from afinar.quantization.engine import Calibrated
from afinar.quantization.stats import Refinement

EPOCHS = 3
_STEPS = 32  # in an epoch, however many windows there are, so that the rates suit any sample


def check(model: Checkpoint, calibration: Calibration) -> None:
    if expert_layers(model, skeleton_of(model)):
        raise InputError(
            f"{model.name} is a mixture of experts, each of which sees too few tokens to be "
            "refined. Leave out --refine."
        )
    if not calibration.held_out:
        raise InputError("--refine holds some windows out, and the sample has only one.")
    check_memory(model, calibration, hessians=0, copies=9)


@torch.no_grad()
def refined(
    model: Checkpoint,
    calibration: Calibration,
    codecs: Mapping[str, BlockType | Grid],
    groups: Mapping[str, tuple[int, int]],
) -> Calibrated:
    """As `gptq`, whose result it gives unless its own has less KL divergence on held-out text."""
    assert calibration.held_out
    windows = [*calibration.windows, *calibration.held_out.windows]
    learnt_from, held = range(calibration.count), range(calibration.count, len(windows))
    layered = Layered(model, calibration.compute)
    network = Unchained(layered, windows, model.name)
    network.embedded()  # which may refuse the model, so it comes before the long wait
    start = gptq.gptq(model, calibration, codecs, groups)
    journal = gptq.journal_of(model, calibration, codecs, ["refine", groups])

    def run(tensors: Mapping[str, checkpoint.Tensor], which: Iterable[int]) -> _Run:
        layered.substitute(tensors)
        embedded = network.embedded()
        return _Run(layered, network, tensors, {window: embedded[window] for window in which})

    tables = {n: schemes.encode(model[n], codecs[n]) for n in codecs.keys() - start.tensors.keys()}
    tensors, every = start.tensors | tables, range(len(windows))
    exact, before, after = run({}, every), run(dict(tensors), held), run(tensors, every)
    with keeping_freed_memory(), progress.task("Refining", len(network.layers), "layers") as task:
        for index, layer in enumerate(network.layers):
            names = ((each, layered.linears.get(each, "")) for each in layer.modules())
            weights = [
                _Weight(linear, name, model[name], codecs[name], groups.get(name, (1, 1)))
                for linear, name in names
                if name in tensors
            ]
            exact.advance(layer)
            if weights and index >= journal.layers:
                matrices = {each: each.learnt(tensors[each.name]) for each in weights}
                error = partial(_error, layer, after, exact)
                layered.substitute(tensors)
                layered.load(layer)
                for name, parts in _learn(matrices, error, learnt_from, held).items():
                    journal.keep(name, parts)
            journal.finish(index + 1)
            tensors.update({w.name: w.stored(journal.results[w.name]) for w in weights})
            before.advance(layer)
            after.advance(layer)
            task.advance()

    tokens, sums = calibration.held_out.tokens, torch.zeros(2)
    for window in held:
        wanted, *found = (each.log_probs(window) for each in (exact, before, after))
        sums += torch.stack([(wanted.exp() * (wanted - own)).sum() for own in found]).cpu()
    result = Refinement(tokens, *(sums / tokens).tolist())
    better = tensors if result.kl_after < result.kl_before else start.tensors
    return replace(start, tensors={name: better[name] for name in start.tensors}, refinement=result)


@dataclass(frozen=True)
class _Run:
    """Some windows on their way through the model with some of its weights replaced."""

    layered: Layered
    network: Unchained
    tensors: Mapping[str, checkpoint.Tensor]
    states: dict[int, Tensor]

    def advance(self, layer: Any) -> None:
        self.layered.substitute(self.tensors)
        self.layered.freeze(layer)
        for window, hidden in self.states.items():
            self.states[window] = self.network.through(layer, window, hidden)

    def log_probs(self, window: int) -> Tensor:
        self.layered.substitute(self.tensors)
        return self.network.logits(window, self.states[window]).log_softmax(-1)


@dataclass(frozen=True, eq=False)
class _Weight:
    """A linear layer's weight, which its blocks may hold transposed or in another order."""

    linear: Any
    name: str
    original: checkpoint.Tensor
    codec: BlockType | Grid
    groups: tuple[int, int]

    def in_block_order(self, weight: Tensor) -> Tensor:
        """A view of something that is shaped like the layer's weight."""
        rows: Tensor = weight.T if isinstance(self.linear, Conv1D) else weight
        return torch.unflatten(rows, 1, (*self.groups, -1)).transpose(1, 2)

    def learnt(self, stored: checkpoint.Tensor) -> LearntMatrix:
        """The original weight must be in the layer."""
        assert stored.encoding
        exact = self.in_block_order(self.linear.weight.detach())
        return LearntMatrix(self._decoded(stored.encoding.parts), self.codec, exact)

    def stored(self, parts: Parts) -> checkpoint.Tensor:
        matrix = regrouped(self._decoded(parts), self.groups[::-1])
        return transposed(matrix) if isinstance(self.linear, Conv1D) else matrix

    def show(self, matrix: LearntMatrix) -> None:
        place = self.in_block_order(self.linear.weight.detach())
        place.copy_(matrix.values.view(place.shape))

    def _decoded(self, parts: Parts) -> checkpoint.Tensor:
        return gptq.decoded(parts, self.original, self.codec, isinstance(self.linear, Conv1D))


def _error(layer: Any, inputs: _Run, outputs: _Run, window: int) -> Tensor:
    """Summed over tokens, each against its own size, since a few have huge states."""
    wanted = outputs.states[window]
    found = inputs.network.through(layer, window, inputs.states[window])
    return ((found - wanted).square().sum(-1) / (wanted.square().sum(-1) + 1e-12)).sum()


def _learn(
    matrices: Mapping[_Weight, LearntMatrix],
    error: Callable[[int], Tensor],
    windows: Sequence[int],
    held: Sequence[int],
) -> dict[str, Parts]:
    """The encodings with the least error on `held`, at the start or after any epoch."""
    for weight, matrix in matrices.items():
        weight.linear.weight = torch.nn.Parameter(torch.empty_like(weight.linear.weight))
        weight.show(matrix)
    trained = [group for matrix in matrices.values() for group in matrix.parameter_groups()]
    optimizer = torch.optim.Adam(trained, betas=(0.5, 0.99), eps=1e-14, fused=True)
    steps, shuffler = min(_STEPS, len(windows)), random.Random(0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 1 - i / (EPOCHS * steps))

    def step(batch: Sequence[int]) -> None:
        with torch.enable_grad():
            for window in batch:
                torch.autograd.backward(error(window))
        for weight, matrix in matrices.items():
            matrix.take_gradient(weight.in_block_order(weight.linear.weight.grad))
            weight.linear.weight.grad = None
        optimizer.step()
        schedule.step()
        for weight, matrix in matrices.items():
            matrix.update()
            weight.show(matrix)

    def encodings() -> dict[str, Parts]:
        return {weight.name: matrix.parts() for weight, matrix in matrices.items()}

    least, best = sum(map(error, held)), encodings()
    for _ in range(EPOCHS):
        order = shuffler.sample(windows, len(windows))
        for first in range(steps):
            step(order[first::steps])
        if (found := sum(map(error, held))) < least:
            least, best = found, encodings()
    return best
