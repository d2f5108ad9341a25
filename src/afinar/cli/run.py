"""`afinar run`."""

from afinar.cli.command import Command, command_named
from afinar.cli.text import printable
from afinar.recipe.runner import RunOptions, RunReport, run

_STATUS = {
    "done": "done",
    "unchanged": "unchanged since the last run",
    "lazy": "computed by the steps that use it",
    "planned": "would run",
}


def render(report: RunReport) -> None:
    for step in report.steps:
        print(f"\n{printable(step.name)} ({step.command}): {_STATUS[step.status]}")
        if step.report is not None:
            command_named(step.command).render(step.report)


def status(report: RunReport) -> int:
    """That of the last step: a failed check ends a run."""
    last = report.steps[-1]
    return command_named(last.command).status(last.report) if last.report else 0


COMMAND = Command(RunOptions, run, render, status=status)
