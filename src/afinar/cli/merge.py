"""`afinar merge`."""

from dataclasses import replace
from typing import Any

from afinar.api.merge import MergeOptions, merge
from afinar.api.tuned_merge import tuned_merge
from afinar.cli import quantize, saving
from afinar.cli.text import estimate, file_titles, print_table, printable
from afinar.formats.reports import SaveReport
from afinar.merge_tuning.report import HeldOut, TunedReport


def render(report: SaveReport) -> None:
    quantize.render(report)
    if not isinstance(report, TunedReport):
        return
    tuning = report.tuning
    file = printable(report.configuration_file)
    repeat = f" are in {file}" if tuning.unstored_inputs else f"; {file} makes the same model again"
    print(f"  the weights from step {tuning.best_step} of {tuning.steps}{repeat}\n")
    tasks = file_titles([score.data for score in tuning.tuned.scores])
    rows = (*tuning.parents, tuning.untuned, tuning.tuned)
    print_table(["held-out loss", *tasks, "mean"], map(_cells, rows))


def _cells(row: HeldOut) -> list[str]:
    losses = (
        estimate(score.metrics["loss"], score.errors.get("loss"), ".3f") for score in row.scores
    )
    return [row.model, *losses, f"{row.loss:.3f}"]


def call(**values: Any) -> SaveReport:
    return tuned_merge(**values) if "tune" in values else _UNTUNED.call(**values)


_UNTUNED = saving.saving_command(MergeOptions, merge, render)
COMMAND = replace(_UNTUNED, call=call)
