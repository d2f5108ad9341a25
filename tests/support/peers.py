"""Other tools and real models, for tests marked `peer`."""

import importlib
import os
import subprocess

import pytest

from afinar import AfinarError
from afinar.formats.references import locate
from benchmarks import native_llama, tools


def missing(reason):
    """Skip, and say why; or fail where every tool should be installed."""
    (pytest.fail if os.environ.get("AFINAR_REQUIRE_PEERS") else pytest.skip)(str(reason))


def library(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        missing(error)


def hub_model(repository):
    """A real model's local folder."""
    try:
        return locate(repository)[0]
    except AfinarError as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


def run_llama(program, *arguments):
    return _run(tools.llama_program, program, arguments)


def run_newer_llama(program, *arguments):
    """A program built from the newer source. That takes too long for CI, so it may be absent."""
    try:
        native_llama.native_program(program)
    except tools.MissingTool as error:
        pytest.skip(str(error))
    return _run(native_llama.native_program, program, arguments)


def run_peer(program, *arguments):
    """Run a program of the peers' own environment."""
    return _run(tools.peer_program, program, arguments)


def _run(find, program, arguments):
    try:
        command = [find(program), *map(str, arguments)]
    except tools.MissingTool as error:
        missing(error)
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done
