"""Scripts with which a shell completes commands, flags and their values."""

import argparse
from collections.abc import Sequence

import shtab

from afinar.api.commands import COMMANDS
from afinar.api.train_method import AWARE_TYPES
from afinar.checkpoint.dtypes import FLOATS
from afinar.cli import flags
from afinar.cli.command import arguments_of, command_named
from afinar.errors import choose
from afinar.formats.table import FOLDER, FORMATS
from afinar.merging.methods import HIERARCHICAL, METHODS
from afinar.quantization.planning import INTEGER_TYPES
from afinar.quantization.presets import PRESETS

SHELLS = ("bash", "zsh", "fish")

_TYPES = [*PRESETS, *INTEGER_TYPES, "fp8", "nf4"]
_ROWS_OF_TABLES = {
    "method": [*METHODS, HIERARCHICAL],
    "leaf": [*METHODS],
    "type": _TYPES,
    "quantize": _TYPES,
    "quantize_aware": AWARE_TYPES,
    "dtype": [*FLOATS],
    "format": [FOLDER, *(name for name, row in FORMATS.items() if row.plan)],
    "device": ["cpu", "cuda", "mps"],
}
"""For options whose annotation does not list their values."""


def values_of(argument: flags.Argument) -> Sequence[str]:
    return argument.choices or _ROWS_OF_TABLES.get(argument.name, ())


def script(shell: str) -> str:
    """It holds every word, so completing never waits for Python."""
    choose(dict.fromkeys(SHELLS), shell, "shell")
    program = argparse.ArgumentParser("afinar")
    program.add_argument("--version", action="store_true", help="Print the version.")
    program.add_argument("--completion", choices=SHELLS, help="Print a shell's completion script.")
    parsers = program.add_subparsers()
    for name, row in COMMANDS.items():
        parser = parsers.add_parser(name, help=row.summary, description=row.summary)
        for argument in arguments_of(command_named(name), described=True):
            action = flags.add(parser, argument)
            if values := values_of(argument):
                action.choices = values
            elif action.nargs != 0:
                vars(action)["complete"] = shtab.FILE
    return shtab.complete(program, shell)
