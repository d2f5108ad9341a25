"""`afinar generate`."""

from typing import Any

from afinar.api.generate import GenerateOptions, GenerateReport, generate
from afinar.cli.command import Command
from afinar.cli.text import printable, wrote
from afinar.generation.reports import Answer
from afinar.wording import counted


def render(report: GenerateReport) -> None:
    if isinstance(report, Answer):
        print(printable(report.text))
        return
    print(f"{wrote(report.output, report.dry_run, report.seconds)}: {counted(report.rows, 'row')}")
    if report.tokens:
        print(f"  {counted(report.tokens, 'token')} at {report.tokens_per_second:.0f} tokens/s")


def show(text: str) -> None:
    print(printable(text), end="", flush=True)


def stream(**values: Any) -> GenerateReport:
    report: GenerateReport = generate(**values, on_text=None if "data" in values else show)
    if isinstance(report, Answer):
        print(flush=True)
    else:
        render(report)
    return report


COMMAND = Command(GenerateOptions, generate, render, stream=stream)
