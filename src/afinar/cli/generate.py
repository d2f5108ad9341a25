"""`afinar generate`."""

from afinar.api.generate import GenerateOptions, generate
from afinar.cli.command import Command
from afinar.cli.text import printable

COMMAND = Command(GenerateOptions, generate, lambda report: print(printable(report.text)))
