"""`afinar run`."""

from afinar.cli.command import Command, command_named
from afinar.cli.text import estimate, file_titles, print_table, printable, size
from afinar.evaluation.metrics import METRICS
from afinar.recipe.grid import GridResult, SettingResult, spelt
from afinar.recipe.runner import RunOptions, RunReport, run

_STATUS = {
    "done": "done",
    "unchanged": "unchanged since the last run",
    "lazy": "computed by the steps that use it",
    "planned": "would run",
}
_NOTES = {"planned": "would run", "diverged": "diverged"}


def render(report: RunReport) -> None:
    for step in report.steps:
        print(f"\n{printable(step.name)} ({step.command}): {_STATUS[step.status]}")
        if step.grid:
            _render_grid(step.name, step.grid)
        elif step.report is not None:
            command_named(step.command).render(step.report)


def _render_grid(name: str, grid: GridResult) -> None:
    settings = grid.settings
    columns = [[key, *(spelt(s.options[key]) for s in settings)] for key in settings[0].options]
    if len({setting.size_bytes for setting in settings if setting.size_bytes}) > 1:
        columns.append(["size", *(size(s.size_bytes) if s.size_bytes else "" for s in settings)])
    scores = next((setting.scores for setting in settings if setting.scores), {})
    for title, data in zip(file_titles(list(scores)), scores, strict=True):
        for index, metric in enumerate(scores[data]):
            heading = METRICS[metric].heading if metric in METRICS else metric
            cells = (_cell(setting, data, metric) for setting in settings)
            columns.append([heading if index else f"{title}\n{heading}", *cells])
    notes = [_NOTES.get(setting.status, "") for setting in settings]
    if grid.best is not None:
        notes[grid.best] = "best"
    header, *rows = zip(*columns, ["", *notes], strict=True)
    print_table(header, rows, left=len(settings[0].options))
    if grid.best is not None:
        output, mean = settings[grid.best].output, "mean " if len(scores) > 1 else ""
        where = f": {output}" if output else ""
        print(printable(f"{name} stands for the best by {mean}{grid.by}{where}"))


def _cell(setting: SettingResult, data: str, metric: str) -> str:
    found = setting.scores.get(data, {}).get(metric)
    spec = METRICS[metric].format if metric in METRICS else ".3f"
    return estimate(found.value, found.error, spec) if found else ""


def status(report: RunReport) -> int:
    """That of the last step: a failed check ends a run."""
    last = report.steps[-1]
    return command_named(last.command).status(last.report) if last.report else 0


COMMAND = Command(RunOptions, run, render, status=status)
