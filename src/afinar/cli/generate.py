"""`afinar generate`."""

from typing import Any

from afinar.api.generate import GenerateOptions, GenerateReport, generate
from afinar.cli.command import Command
from afinar.cli.text import printable


def stream(**values: Any) -> GenerateReport:
    report = generate(**values, on_text=lambda text: print(printable(text), end="", flush=True))
    print(flush=True)
    return report


COMMAND = Command(
    GenerateOptions, generate, lambda report: print(printable(report.text)), stream=stream
)
