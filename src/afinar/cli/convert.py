"""`afinar convert`."""

from afinar.api.convert import ConvertOptions, ConvertReport, convert
from afinar.cli import saving
from afinar.cli.command import Command


def render(report: ConvertReport) -> None:
    saving.render(report)
    print(f"  from {report.source_format} to {report.target_format}")


COMMAND = Command(ConvertOptions, convert, render)
