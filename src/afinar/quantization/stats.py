"""A quantized checkpoint's account of itself, which fills in as its tensors are computed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.codecs.error import Error, Tally
from afinar.formats.gguf import container
from afinar.formats.reports import Budget, Report, SaveReport
from afinar.quantization.planning import Fallback
from afinar.storage.disk import FilePlan


@dataclass(frozen=True)
class Refinement:
    """KL divergences from the original, on tokens that no weight learnt from.

    The weights that are written are those with the lower one.
    """

    held_out_tokens: int
    kl_before: float
    kl_after: float


@dataclass(frozen=True)
class QuantizeReport(SaveReport):
    """What `save` reports of a model that comes from `quantize`."""

    original_size_bytes: int
    quantized_size_bytes: int
    """Both sizes are of the tensors, scales included, and leave out headers and side files."""
    compression_ratio: float
    parameters_quantized: int
    mean_quantization_error: float | None
    max_quantization_error: float | None
    """Absolute errors over the quantized parameters. A dry run has none."""
    fallbacks: list[Fallback]
    """Each tensor that could not have its type."""
    plan: dict[str, str] = field(default_factory=dict)
    """Under a budget, the type that each quantized tensor was given."""
    imatrix: str | None = None
    """The importance matrix that is written beside the output, if any."""
    refinement: Refinement | None = None


@dataclass
class QuantizationStats(Report):
    tensors: Mapping[str, Tensor]
    original_bytes: Mapping[str, int]
    tallies: Mapping[str, Tally]
    """One for each tensor that is quantized."""
    fallbacks: list[Fallback]
    imatrix: tuple[Json, Mapping[str, Tensor]] | None
    """The metadata and tensors of an importance matrix that is to be written beside it."""
    refinement: Callable[[], Refinement | None]
    """Runs the calibration, if that has not run."""
    budget: Budget | None = None

    def sidecars(self, output: Path) -> Mapping[Path, FilePlan]:
        return {_imatrix_path(output): container.plan(*self.imatrix)} if self.imatrix else {}

    def finish(self, saved: SaveReport, written: Checkpoint) -> QuantizeReport:
        error = Error.total(tally.error for tally in self.tallies.values())
        sizes = self.original_bytes  # a folder may have a copy under a tied name
        original = sum(sizes[name if name in sizes else written.ties[name]] for name in written)
        return QuantizeReport(
            **vars(saved),
            original_size_bytes=original,
            quantized_size_bytes=written.nbytes,
            compression_ratio=original / written.nbytes,
            parameters_quantized=sum(self.tensors[name].size for name in self.tallies),
            mean_quantization_error=None if saved.dry_run else error.mean,
            max_quantization_error=None if saved.dry_run else error.largest,
            fallbacks=self.fallbacks,
            plan={name: self.tensors[name].stored_as for name in self.tallies if self.budget},
            imatrix=str(_imatrix_path(Path(saved.output))) if self.imatrix else None,
            refinement=None if saved.dry_run else self.refinement(),
        )


def _imatrix_path(output: Path) -> Path:
    return output.with_name(f"{container.without_part(output).stem}.imatrix.gguf")
