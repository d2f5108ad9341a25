"""Measuring size against error for each quantization setting."""

from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated

from afinar.analysis.sweep_page import SweepPoint, check_sweep_page, write_sweep_page
from afinar.api.options import COMMA_SEPARATED, Model, command, options
from afinar.api.save import claiming_output
from afinar.formats.loading import load
from afinar.quantization.sweep_report import SweepReport, choose_candidates, sweep_model


@options
class SweepOptions:
    model: Model
    """The model to measure."""
    _: KW_ONLY
    types: Annotated[list[str] | None, COMMA_SEPARATED] = None
    """Measure only the settings of these types, such as int4,nf4,q4_k_m or mxfp4_moe."""
    min_sqnr: float = 22.0
    """Recommend the smallest setting with at least this signal-to-noise ratio, in decibels."""
    html: Path | None = None
    """Also write a page with the plot and the table."""

    def __post_init__(self) -> None:
        choose_candidates(self.types)


@command(SweepOptions)
@claiming_output
def sweep(options: SweepOptions) -> SweepReport:
    """Measure each quantization setting on a model's own tensors, which are read once."""
    if options.html:
        check_sweep_page(options.html)
    report = sweep_model(load(options.model), choose_candidates(options.types), options.min_sqnr)
    if options.html:
        points = [SweepPoint.of(result) for result in report.results]
        write_sweep_page(options.html, f"Quantizing {report.model}", points)
    return report
