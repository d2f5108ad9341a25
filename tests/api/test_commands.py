"""What every row of the table of commands must provide."""

import ast
import dataclasses
import inspect
import subprocess
import sys
import typing

import pytest

import afinar
from afinar.api import commands
from afinar.api.commands import COMMANDS, STEPS, TUNED_MERGE
from afinar.api.options import option_names
from afinar.cli.command import command_named

ROWS = {**COMMANDS, "tuned merge": TUNED_MERGE}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_row_names_a_function_with_its_options_and_its_report(row):
    signature, names = inspect.signature(row.function), option_names(row.options)
    assert set(names) <= set(signature.parameters)
    assert row.base in (None, *names)
    assert row.lazy == (signature.return_annotation is afinar.Checkpoint)
    assert all(map(dataclasses.is_dataclass, typing.get_args(row.report) or [row.report]))


@pytest.mark.parametrize("word", COMMANDS)
def test_python_and_the_command_line_have_the_same_command(word):
    row = COMMANDS[word]
    assert getattr(afinar, row.name) is row.function
    assert row.name in afinar.__all__
    assert command_named(word).options is row.options


def test_type_checkers_see_every_public_name():
    nodes = [n for m in (afinar, commands) for n in ast.walk(ast.parse(inspect.getsource(m)))]
    assert {node.asname for node in nodes if isinstance(node, ast.alias)} - {None} == set(
        afinar.__all__
    )


def test_a_command_imports_only_itself():
    code = """
import sys, afinar
def loaded(): print(*sorted(name for name in sys.modules if name.startswith("afinar")))
loaded()
afinar.run, afinar.inspect
loaded()
"""
    at_first, later = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert at_first == "afinar afinar.version"
    assert {row.name for row in STEPS.values() if f"afinar.api.{row.name}" in later.split()} == {
        "inspect"
    }
