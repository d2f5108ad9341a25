"""`afinar predict`."""

from afinar.api.predict import PredictOptions, predict
from afinar.cli.command import Command
from afinar.cli.text import estimate, print_table, wrote
from afinar.evaluation.estimates import Estimate
from afinar.evaluation.voting import PredictReport
from afinar.wording import counted

_COLUMNS = {
    "accuracy": ("accuracy", ".1%"),
    "f1": ("macro F1", ".3f"),
    "mse": ("squared error", ".4g"),
    "mae": ("absolute error", ".4g"),
}


def render(report: PredictReport) -> None:
    several = len(report.models) > 1
    how = f", by {report.voting} vote of {len(report.models)} models" if several else ""
    print(f"{wrote(report.output, report.dry_run)}: {counted(report.rows, 'row')}{how}")
    if not report.scores:
        return
    rows = [[voter.model, f"{voter.weight:.3g}", *_cells(voter.scores)] for voter in report.models]
    if several:
        rows.append([f"{report.voting} vote", "", *_cells(report.scores)])
    print(f"\nOn {counted(report.labelled_rows, 'labelled row')}, ± one standard error:")
    print_table(["model", "weight", *(_COLUMNS[name][0] for name in report.scores)], rows)


def _cells(scores: dict[str, Estimate]) -> list[str]:
    return [estimate(each.value, each.error, _COLUMNS[name][1]) for name, each in scores.items()]


COMMAND = Command(PredictOptions, predict, render)
