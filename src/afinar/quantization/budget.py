"""Choosing each tensor's type so that a model loses least within a budget of bytes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Literal

import numpy as np

from afinar import progress
from afinar.architectures.tensors import placements
from afinar.checkpoint import Array, Checkpoint, Tensor
from afinar.checkpoint.dtypes import FLOAT16, FLOAT32
from afinar.checkpoint.scheduler import parallel_map
from afinar.checkpoint.views import gather, transposed
from afinar.codecs import ggml, schemes
from afinar.codecs.ggml import BlockType
from afinar.codecs.ggml_blocks import PRUNED_SHARE
from afinar.codecs.schemes import Scheme
from afinar.codecs.stacks import stacked
from afinar.errors import InputError
from afinar.formats import safetensors
from afinar.formats.gguf import model as gguf
from afinar.quantization import knapsack
from afinar.quantization.engine import Job, quantize
from afinar.quantization.planning import Plan, by_stored_tensor

START = "f16"
"""The preset whose plan is revised. It fits every tensor."""

Use = Literal["layer", "head", "lookup"]

_LEFT: dict[Use, float] = {"layer": 0.4, "head": 0.65, "lookup": 1.0}
"""About how much of plain rounding's loss calibration leaves. A head has error feedback, but no
later layer to make up for it, and a lookup has neither."""

_SAMPLE = 1 << 15  # of a tensor's values are encoded in each type
_FEWEST_ROWS = 32
_LAST_RESORT = 1e6


@dataclass(frozen=True)
class Sensitivity:
    """The KL divergence for each unit of squared error in a weight of [outputs, inputs]."""

    use: Use
    rows: Array
    columns: Array
    """Its sums along each axis. That of a value is about its row's times its column's share."""

    @staticmethod
    def of_stack(matrices: Sequence["Sensitivity"]) -> "Sensitivity":
        """A stack has its matrices' rows in turn, and they share its columns."""
        rows = np.concatenate([each.rows for each in matrices])
        return Sensitivity(matrices[0].use, rows, np.sum([each.columns for each in matrices], 0))


Measure = Callable[[], Mapping[str, Sequence[Sensitivity]]]
"""Gives a sensitivity for each use that the model makes of each weight."""


def within(job: Job, size: int | None, bits: float | None, measure: Measure | None) -> Job:
    """The job with its types chosen for a file of `size` bytes, or for `bits` for each weight."""
    menu = _Menu(job.model, job.plan, has_importance=measure is not None)
    stored = list(placements(job.model) if job.model.config else job.model)
    parameters = sum(job.model[name].size for name in stored)
    limit = size or int(Fraction(str(bits)) * parameters / 8)

    def nbytes(plan: Plan, **options: int) -> int:
        model = quantize(Job(job.model, plan, job.options | options))
        if size:
            return (gguf.plan if model.config else safetensors.plan)(model).size
        return sum(model[name].nbytes for name in stored)

    if (least := nbytes(menu.smallest)) > limit:
        if size:
            least = nbytes(menu.smallest, target_size=least)  # a file records its target's digits
            problem = f"{size:,} bytes. The smallest possible file has {least:,}"
        else:
            fewest = math.ceil(800 * least / parameters) / 100
            problem = f"{bits:g} bits for each weight. The fewest possible is {fewest:g}"
        raise InputError(f"{job.model.name} does not fit in {problem}.")

    def choose_types() -> Plan:
        losses, spare = menu.losses(measure and measure()), limit - least
        # A header or its padding may grow with the types, and then the tensors must give way.
        while (over := nbytes(plan := menu.best(losses, spare)) - limit) > 0:
            spare = max(0, spare - over)
        return plan

    return replace(job, choose_types=choose_types, size_limit=size)


@dataclass(frozen=True)
class _Menu:
    """The types that are open to a plan's tensors: to all but those that the user chose for.

    They are by their names in the output, since experts that it stacks must have one type.
    """

    model: Checkpoint
    start: Plan
    has_importance: bool

    @cached_property
    def members(self) -> dict[str, list[str]]:
        choices = self.start.choices
        return by_stored_tensor({name: own for name, own in choices.items() if not own.requested})

    @cached_property
    def types(self) -> dict[str, list[Scheme]]:
        """Smallest first."""
        kinds = sorted(ggml.SEARCHING.values(), key=lambda kind: kind.nbytes / kind.length)
        if not self.has_importance:
            kinds = [kind for kind in kinds if kind.name not in ggml.NEED_IMPORTANCE]
        return {
            name: [*(k for k in kinds if self._matrix(name).width % k.length == 0), FLOAT16]
            for name in self.members
        }

    @property
    def smallest(self) -> Plan:
        return self._plan([0] * len(self.types))

    def losses(self, sensitivities: Mapping[str, Sequence[Sensitivity]] | None) -> list[Array]:
        def measure(name: str) -> Array:
            task.advance()
            matrix, kinds = self._matrix(name), self.types[name]
            if sensitivities is None:
                return _relative_errors(matrix, kinds) * _penalties(matrix, kinds)
            uses = zip(*(sensitivities[member] for member in self.members[name]), strict=True)
            found = [Sensitivity.of_stack(each) for each in uses]
            return _divergences(matrix, kinds, found) * _penalties(matrix, kinds)

        with progress.task("Trying types", len(self.types), "tensors") as task:
            return parallel_map(measure, list(self.types))

    def best(self, losses: Sequence[Array], spare: int) -> Plan:
        """The plan of least loss that takes at most `spare` bytes more than the smallest."""
        sizes = [
            np.array([_nbytes(self._matrix(name).size, kind) for kind in kinds])
            for name, kinds in self.types.items()
        ]
        return self._plan(knapsack.solve([size - size[0] for size in sizes], losses, spare))

    def _matrix(self, name: str) -> Tensor:
        first, *others = names = self.members[name]
        tensor = stacked([self.model[each] for each in names]) if others else self.model[first]
        return transposed(tensor) if self.start.choices[first].transposed else tensor

    def _plan(self, picks: Sequence[int]) -> Plan:
        choices = dict(self.start.choices)
        for (name, kinds), pick in zip(self.types.items(), picks, strict=True):
            choices |= {n: replace(choices[n], scheme=kinds[pick]) for n in self.members[name]}
        return replace(self.start, choices=choices)


def _nbytes(size: int, kind: Scheme) -> int:
    return size // kind.length * kind.nbytes if isinstance(kind, BlockType) else 2 * size


def _penalties(matrix: Tensor, kinds: Sequence[Scheme]) -> Array:
    """A pruned matrix takes a type that would move its zeros only if nothing else fits."""
    is_pruned = (_sample(matrix, np.ones(matrix.height)).numpy() == 0).mean() >= PRUNED_SHARE
    moves_zeros = np.array([isinstance(kind, BlockType) and not kind.has_zero for kind in kinds])
    return np.where(is_pruned & moves_zeros, _LAST_RESORT, 1)


def _divergences(matrix: Tensor, kinds: Sequence[Scheme], found: Sequence[Sensitivity]) -> Array:
    losses = np.zeros(len(kinds))
    for each in found:
        if total := each.rows.sum():
            sample = _sample(matrix, each.rows)
            errors = [_squared_errors(sample, kind, each.columns / total) for kind in kinds]
            losses += _LEFT[each.use] * np.mean(errors, axis=1) @ each.columns
    return losses


def _relative_errors(matrix: Tensor, kinds: Sequence[Scheme]) -> Array:
    """Summed over the values, and divided by their mean square: a layer's scale is arbitrary."""
    sample = _sample(matrix, np.ones(matrix.height))
    signal = np.square(sample.numpy(), dtype=float).mean() or 1.0
    errors = [_squared_errors(sample, kind, None).mean() for kind in kinds]
    return np.asarray(np.array(errors) * matrix.size / signal)


def _sample(matrix: Tensor, weights: Array) -> Tensor:
    """Rows at even steps through the running sum of their weights, so a plain mean is weighted."""
    count = min(matrix.height, max(_FEWEST_ROWS, _SAMPLE // matrix.width))
    running = np.cumsum(weights, dtype=float)
    rows = np.searchsorted(running, (np.arange(count) + 0.5) / count * running[-1])
    values = gather(replace(matrix, read=matrix.values), rows)
    return Tensor.of(values.astype(np.float32), matrix.label)


def _squared_errors(sample: Tensor, kind: Scheme, importance: Array | None) -> Array:
    restored = schemes.encode(sample, kind, importance=importance).numpy().astype(FLOAT32)
    errors: Array = np.square(restored - sample.numpy(), dtype=float)
    return errors
