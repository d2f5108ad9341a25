"""The command line: one thin module for each command, which parses, calls and renders."""

from afinar.cli.app import main

__all__ = ["main"]
