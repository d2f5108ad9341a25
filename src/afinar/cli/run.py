"""`afinar run`."""

import importlib

from afinar.cli.command import Command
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
            importlib.import_module(f"afinar.cli.{step.command}").COMMAND.render(step.report)


COMMAND = Command(RunOptions, run, render)
