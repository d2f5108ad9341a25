"""`afinar convert`."""

from afinar.api.convert import ConvertOptions, ConvertReport, convert
from afinar.cli import saving
from afinar.cli.command import Command
from afinar.cli.text import printable


def render(report: ConvertReport) -> None:
    saving.render(report)
    print(f"  from {report.source_format} to {report.target_format}")
    if report.unsupported_operations:
        print(f"  not carried over: {printable(', '.join(report.unsupported_operations))}")


COMMAND = Command(ConvertOptions, convert, render)
