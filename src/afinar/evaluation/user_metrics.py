"""A metric that is the user's own function."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from afinar.errors import InputError, suggestion

KEYWORDS = ("prompt", "completion", "expected", "row")


def load_function(path: Path, name: str) -> Callable[..., Any]:
    """Runs the file, as importing it would. It may import the files beside it."""
    module = ModuleType(f"afinar_metric_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.insert(0, folder := str(path.parent.resolve()))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # with no stale bytecode
    except Exception as error:
        raise InputError(f"{path} cannot be run: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(folder)
    functions: dict[str, Callable[..., Any]] = {
        key: value for key, value in vars(module).items() if callable(value)
    }
    if name not in functions:
        raise InputError(f"{path} has no function {name}.{suggestion(name, functions)}")
    return functions[name]


def as_judge(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """It is given only the keywords that it takes."""
    signature = inspect.signature(function)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    taken = [key for key in KEYWORDS if takes_all or key in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        raise InputError(f"{name} is called with {', '.join(KEYWORDS)}: {error}.") from None
    return lambda **given: function(**{key: given[key] for key in taken})
