"""Measuring many settings on a model in one read. Each is just what `quantize` would write."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from afinar import progress
from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.scheduler import parallel_map
from afinar.checkpoint.views import transposed
from afinar.codecs.error import Error, Tally
from afinar.codecs.ggml import BLOCK_TYPES
from afinar.codecs.integer_grid import Granularity, Grid
from afinar.codecs.nf4 import Nf4
from afinar.quantization import engine, planning
from afinar.quantization.benchmarks import BenchmarkResult
from afinar.quantization.planning import INTEGER_TYPES, Choice, Plan, Setting, is_matrix
from afinar.quantization.presets import PRESETS, Preset

_SHARINGS: list[tuple[Granularity, int | None]] = [
    ("tensor", None),
    ("channel", None),
    *(("group", size) for size in (128, 64, 32)),
]
_WORST_SHOWN = 5


@dataclass(frozen=True)
class Candidate:
    name: str
    setting: Setting
    options: dict[str, str | int | bool]
    """The arguments of `quantize` that give it."""
    bits: int
    granularity: str
    mode: str


@dataclass(frozen=True)
class TensorError:
    tensor: str
    stored_as: str
    sqnr_db: float
    max_error: float


@dataclass(frozen=True)
class SweepResult(BenchmarkResult):
    """Sizes are of the whole model. Errors are over all its matrices, quantized or not."""

    options: dict[str, str | int | bool]
    size_bytes: int
    bits_per_weight: float
    fallbacks: int
    worst_tensors: list[TensorError]
    pareto: bool = False
    """Whether no other setting is at least as small and as exact, and better in one."""
    needs_importance: bool = False
    """Whether `quantize` needs calibration or an imatrix too. The errors here are without."""


def candidates() -> list[Candidate]:
    found = [
        Candidate(name, preset, {"type": name}, _whole_bits(preset), "group", "ggml")
        for name, preset in PRESETS.items()
        if preset.body in BLOCK_TYPES
    ]
    for double in (True, False):
        nf4 = Nf4(double=double)
        options: dict[str, str | int | bool] = {"type": "nf4"}
        options |= {} if double else {"double_quantization": False}
        found.append(Candidate(nf4.name, nf4, options, 4, "group", "nf4"))
    for kind, (granularity, size), symmetric in itertools.product(
        INTEGER_TYPES, _SHARINGS, (True, False)
    ):
        grid = Grid(INTEGER_TYPES[kind], granularity, size, symmetric)
        options = {"type": kind, "group_size": size} if size else {"type": kind}
        options |= {} if size else {"granularity": granularity}
        options |= {} if symmetric else {"asymmetric": True}
        mode = "symmetric" if symmetric else "asymmetric"
        found.append(Candidate(grid.name, grid, options, grid.bits, granularity, mode))
    return found


def _whole_bits(preset: Preset) -> int:
    kind = BLOCK_TYPES[preset.bulk]
    return 8 * kind.nbytes // kind.length


def measure(model: Checkpoint, plans: Sequence[tuple[Candidate, Plan]]) -> list[SweepResult]:
    """Smallest first. Memory is bounded by the largest tensor, which is held while it is tried."""
    matrices = {name: tensor for name, tensor in model.items() if is_matrix(tensor)}
    trials: dict[str, dict[Choice | None, _Trial]] = {}
    total = sum(tensor.nbytes for tensor in matrices.values())
    with progress.task("Measuring", total, "bytes") as task:
        for name, tensor in matrices.items():
            # Settings often agree about a tensor, as presets do wherever they fall back.
            choices = list(dict.fromkeys(_bare(plan.choices.get(name)) for _, plan in plans))
            trials[name] = dict(zip(choices, _try_all(tensor, choices), strict=True))
            task.advance(tensor.nbytes)
    results = [_result(model, candidate, plan, trials) for candidate, plan in plans]
    results.sort(key=lambda result: (result.size_bytes, result.mse))
    return [
        replace(result, pareto=not any(_beats(other, result) for other in results))
        for result in results
    ]


@dataclass(frozen=True)
class _Trial:
    error: Error
    nbytes: int = 0


def _bare(choice: Choice | None) -> Choice | None:
    return choice and Choice(choice.scheme, choice.transposed)


def _try_all(tensor: Tensor, choices: list[Choice | None]) -> list[_Trial]:
    array = np.concatenate(tensor.map_tiles(tensor.read)).reshape(tensor.shape)
    held = replace(tensor, read=Tensor.of(array, tensor.label).read)

    def attempt(choice: Choice | None) -> _Trial:
        source, tally = held, Tally()
        if choice and choice.transposed:
            source = transposed(held)
        encoded = engine.encode(source, Choice(choice.scheme), tally.observe) if choice else source

        def pull(rows: slice) -> None:
            values = encoded.read(rows)
            if encoded is source:  # nothing is lost, but its values are part of the signal
                values = source.values(rows).astype(np.float32)
                tally.observe(rows.start * source.width, values, values)

        encoded.map_tiles(pull)
        return _Trial(tally.error, encoded.nbytes)

    return parallel_map(attempt, choices)


def _result(
    model: Checkpoint,
    candidate: Candidate,
    plan: Plan,
    trials: Mapping[str, Mapping[Choice | None, _Trial]],
) -> SweepResult:
    own = {name: tried[_bare(plan.choices.get(name))] for name, tried in trials.items()}
    error = Error.total(trial.error for trial in own.values())
    size = sum(
        own[name].nbytes if name in plan.choices else engine.unquantized(name, tensor, plan).nbytes
        for name, tensor in model.items()
    )
    suffering = [
        TensorError(name, choice.scheme.name, own[name].error.sqnr_db, own[name].error.largest)
        for name, choice in plan.choices.items()
        if own[name].error.squared
    ]
    return SweepResult(
        name=candidate.name,
        num_elements=error.count,
        bits=candidate.bits,
        granularity=candidate.granularity,
        mode=candidate.mode,
        mse=error.mse,
        max_error=error.largest,
        sqnr_db=error.sqnr_db,
        compression_ratio=model.nbytes / size,
        options=candidate.options,
        size_bytes=size,
        bits_per_weight=8 * size / model.parameters,
        fallbacks=sum(choice.fallback is not None for choice in plan.choices.values()),
        worst_tensors=sorted(suffering, key=lambda worst: worst.sqnr_db)[:_WORST_SHOWN],
        needs_importance=bool(planning.needing_importance(plan)),
    )


def _beats(one: SweepResult, other: SweepResult) -> bool:
    ours, theirs = (one.size_bytes, one.mse), (other.size_bytes, other.mse)
    return ours != theirs and ours[0] <= theirs[0] and ours[1] <= theirs[1]
