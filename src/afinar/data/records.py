"""What the reader of each format gives: named values, and where they stand."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from afinar.errors import InputError, install_hint


class Record(NamedTuple):
    place: str
    """Such as "line 7"."""
    values: Mapping[str, Any]
    problem: str = ""
    """Why it could not be read, if it could not."""


class Records(NamedTuple):
    read: Callable[[], Iterator[Record]]
    """Each call starts again from the first."""
    warnings: tuple[str, ...] = ()


@contextmanager
def reading_with(library: str, path: Path, kind: str) -> Iterator[Any]:
    """An optional library, whose exceptions are blamed on the file."""
    try:
        module = importlib.import_module(library)
    except ImportError:
        raise InputError(f"Reading {path} needs {library}. {install_hint('train')}") from None
    try:
        yield module
    except InputError:
        raise
    except Exception as error:  # a damaged file can end in any type of exception
        raise InputError(f"{path} cannot be read as {kind}: {error}") from None
