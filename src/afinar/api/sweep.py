"""Measuring size against error for each quantization setting."""

from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated

from afinar.analysis.sweep_page import SweepPoint, check_sweep_page, write_sweep_page
from afinar.api.options import COMMA_SEPARATED, Model, command, options
from afinar.api.save import claiming_output
from afinar.architectures.tensors import placements
from afinar.checkpoint import Checkpoint, SideFiles
from afinar.errors import InputError, choose
from afinar.formats.loading import load
from afinar.quantization import planning, sweeping
from afinar.quantization.presets import Preset
from afinar.quantization.sweeping import Candidate, SweepResult


@options
class SweepOptions:
    model: Model
    """The model to measure."""
    _: KW_ONLY
    types: Annotated[list[str] | None, COMMA_SEPARATED] = None
    """Measure only the settings of these types, such as int4,nf4,q4_k_m."""
    min_sqnr: float = 22.0
    """Recommend the smallest setting with at least this signal-to-noise ratio, in decibels."""
    html: Path | None = None
    """Also write a page with the plot and the table."""

    def __post_init__(self) -> None:
        _chosen(self.types)


@dataclass(frozen=True)
class SweepReport:
    model: str
    original_size_bytes: int
    results: list[SweepResult]
    """Smallest first."""
    min_sqnr_db: float
    recommended: str | None
    """The smallest result on the Pareto front that reaches `min_sqnr_db`."""
    warnings: list[str]


@command(SweepOptions)
@claiming_output
def sweep(options: SweepOptions) -> SweepReport:
    """Measure each quantization setting on a model's own tensors, which are read once."""
    if options.html:
        check_sweep_page(options.html)
    model = load(options.model)
    chosen, warnings = _chosen(options.types), list(model.warnings)
    for_presets = model
    if any(isinstance(candidate.setting, Preset) for candidate in chosen):
        for_presets = _as_presets_see_it(model, warnings)
    if any(tensor.encoding for tensor in model.values()):
        warnings.append(f"{model.name} is already quantized, and these errors add to its own.")
    plans = [
        (c, planning.plan(for_presets if isinstance(c.setting, Preset) else model, c.setting))
        for c in chosen
    ]
    results = sweeping.measure(model, plans)
    if options.html:
        write_sweep_page(options.html, f"Quantizing {model.name}", list(map(_point, results)))
    good = (r.name for r in results if r.pareto and r.sqnr_db >= options.min_sqnr)
    return SweepReport(
        model.name, model.nbytes, results, options.min_sqnr, next(good, None), warnings
    )


def _chosen(types: list[str] | None) -> list[Candidate]:
    by_type: dict[str, list[Candidate]] = {}
    for candidate in sweeping.candidates():
        by_type.setdefault(str(candidate.options["type"]), []).append(candidate)
    names = dict.fromkeys(name.lower() for name in types or by_type)
    return [each for name in names for each in choose(by_type, name, "type to measure")]


def _as_presets_see_it(model: Checkpoint, warnings: list[str]) -> Checkpoint:
    """A model that GGUF has no place for can still be measured as a bare state dict."""
    try:
        if model.config:
            placements(model)
    except InputError as error:
        warnings.append(f"{error}\nThe ggml types are measured as for a model with no config.")
        return replace(model, files=SideFiles())
    return model


def _point(result: SweepResult) -> SweepPoint:
    return SweepPoint(
        setting=result.name,
        bits_per_weight=result.bits_per_weight,
        size_bytes=result.size_bytes,
        mse=result.mse,
        max_error=result.max_error,
        sqnr_db=result.sqnr_db,
        pareto=result.pareto,
    )
