"""Carrying out a plan: a lazy checkpoint that measures its own error as it is computed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from afinar.checkpoint import Array, Checkpoint, Json, Tensor
from afinar.checkpoint.dtypes import FLOAT32, is_float
from afinar.checkpoint.mapping import derive
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.views import deferred, regrouped
from afinar.codecs import schemes
from afinar.codecs.error import Observer, Tally
from afinar.codecs.ggml import READABLE, BlockType
from afinar.codecs.integer_grid import Grid
from afinar.formats.reports import Budget, with_report
from afinar.quantization import imatrix
from afinar.quantization.planning import Choice, Plan
from afinar.quantization.stats import QuantizationStats, Refinement


@dataclass(frozen=True)
class Calibrated:
    """What comes of running a model on calibration data. All are by tensor name."""

    tensors: dict[str, Tensor]
    """Encoded."""
    importance: dict[str, Array]
    """The mean square of each linear layer's inputs, behind the layers that were quantized. A stack
    has each expert's in turn."""
    tokens: dict[str, Array]
    """How many came to each of those layers or experts."""
    refinement: Refinement | None = None

    def measured(self, name: str) -> tuple[Array, Array]:
        return self.importance[name], self.tokens[name]


@dataclass(frozen=True)
class Job:
    model: Checkpoint
    plan: Plan
    options: Json
    """For the record."""
    importance: Mapping[str, Array] = field(default_factory=dict)
    """From an importance matrix, by tensor name."""
    calibrate: Callable[[Mapping[str, BlockType | Grid]], Calibrated] | None = None
    """Encodes, in their types, those of the tensors that are linear layers' weights."""
    imatrix_header: imatrix.Header | None = None
    """Set if calibration is also to give an importance matrix."""
    choose_types: Callable[[], Plan] | None = None
    """Gives the plan with its final types, which takes long enough to be left until needed."""
    size_limit: int | None = None

    def reading(self, files: set[Path], warnings: Sequence[str] = ()) -> "Job":
        """The job with more inputs, which no output may replace."""
        sources, warnings = self.model.sources | files, (*self.model.warnings, *warnings)
        return replace(self, model=replace(self.model, sources=sources, warnings=warnings))


def quantize(job: Job) -> Checkpoint:
    model = job.model
    tallies = {name: Tally() for name in job.plan.choices}
    plan = once(job.choose_types or (lambda: job.plan))
    calibrated = once(lambda: _calibrate(job, plan(), tallies))

    def make(name: str) -> Tensor:
        if not (choice := plan().choices.get(name)):
            return unquantized(name, model[name], plan())
        plain = encode(model[name], choice, tallies[name].observe, job.importance.get(name))
        if not job.calibrate:
            return plain
        return deferred(plain, lambda: calibrated().tensors.get(name, plain))

    def make_all() -> dict[str, Tensor]:
        return {name: make(name) for name in model}

    tensors = _Later(once(make_all)) if job.choose_types else make_all()
    warnings = list(job.plan.warnings)
    if any(tensor.encoding for tensor in model.values()):
        warnings.append(
            f"{model.name} is already quantized, and the two errors will add up. Only the second "
            "is reported. Start from the original weights if you have them."
        )
    derived = derive(
        "quantize",
        [model],
        job.options,
        tensors=tensors,
        files=model.files,
        name=f"{model.name} as {job.options.get('type', 'mixed types')}",
        warnings=warnings,
        preparations=[calibrated] if job.calibrate else [],
    )
    matrix = None
    if header := job.imatrix_header:
        matrix = imatrix.contents(header, model, lambda name: calibrated().measured(name))
    budget = Budget(job.size_limit, min(job.size_limit or 0, model.nbytes))
    stats = QuantizationStats(
        tensors,
        original_bytes={name: tensor.nbytes for name, tensor in model.items()},
        tallies=tallies,
        fallbacks=[choice.fallback for choice in job.plan.choices.values() if choice.fallback],
        imatrix=matrix,
        refinement=lambda: calibrated().refinement if job.calibrate else None,
        budget=budget if job.choose_types else None,
    )
    return with_report(derived, stats)


@dataclass(frozen=True)
class _Later(Mapping[str, Tensor]):
    """Tensors that are made when first asked for, which a recipe that skips their step never is."""

    made: Callable[[], Mapping[str, Tensor]]

    def __getitem__(self, name: str) -> Tensor:
        return self.made()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.made())

    def __len__(self) -> int:
        return len(self.made())


def codecs_to_calibrate(model: Checkpoint, plan: Plan) -> dict[str, BlockType | Grid]:
    return {
        name: choice.scheme
        for name, choice in plan.choices.items()
        if isinstance(choice.scheme, BlockType | Grid) and not _is_copied(model[name], choice)
    }


def _calibrate(job: Job, plan: Plan, tallies: Mapping[str, Tally]) -> Calibrated:
    assert job.calibrate
    calibrated = job.calibrate(codecs_to_calibrate(job.model, plan))
    for name, encoded in calibrated.tensors.items():
        encoded.map_tiles(partial(_observe, tallies[name], job.model[name], encoded))
    return calibrated


def _observe(tally: Tally, original: Tensor, encoded: Tensor, rows: slice) -> None:
    values = original.values(rows).astype(FLOAT32, copy=False)
    tally.observe(rows.start * original.width, values, encoded.values(rows))


def encode(
    tensor: Tensor, choice: Choice, observe: Observer | None, importance: Array | None = None
) -> Tensor:
    scheme = choice.scheme
    if not isinstance(scheme, schemes.Codec):
        return schemes.encode(tensor, scheme, observe=observe)
    if _is_copied(tensor, choice):
        return tensor
    if groups := choice.regrouped:  # `importance` is llama.cpp's, and so in the blocks' order
        moved = regrouped(tensor, groups)
        encoded = schemes.encode(moved, scheme, importance=importance, observe=observe)
        return regrouped(encoded, groups[::-1])
    return schemes.encode(
        tensor, scheme, across=choice.transposed, importance=importance, observe=observe
    )


def unquantized(name: str, tensor: Tensor, plan: Plan) -> Tensor:
    in_blocks = tensor.encoding and tensor.encoding.scheme in READABLE
    if in_blocks and any(isinstance(choice.scheme, BlockType) for choice in plan.choices.values()):
        return tensor
    dtype = FLOAT32 if name in plan.widened else tensor.dtype
    # A buffer, such as an attention mask, may be infinite by design. A parameter may not.
    is_parameter = is_float(tensor.dtype) and name.endswith(("weight", "bias"))
    return replace(tensor.astype(dtype), read=tensor.values if is_parameter else tensor.read)


def _is_copied(tensor: Tensor, choice: Choice) -> bool:
    """Whether it already has its ggml type, so that a second rounding could only lose more."""
    if not ((encoding := tensor.encoding) and isinstance(choice.scheme, BlockType)):
        return False
    found = encoding.scheme, encoding.transposed, encoding.regrouped
    return found == (choice.scheme.name, choice.transposed, choice.regrouped)
