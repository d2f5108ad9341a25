"""The command line: one thin module for each command, which parses, calls and renders."""

from afinar.cli.app import main, program

__all__ = ["main", "program"]
