"""The door to the half of afinar that needs torch and transformers."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY

from pydantic import PositiveInt

from afinar.api.options import OptionError, options
from afinar.errors import InputError, install_hint


@options
class DataOptions:
    """How the rows of a data file are read."""

    _: KW_ONLY
    prompt_column: str | None = None
    """The key that holds a row's prompt, if it is not `prompt`."""
    completion_column: str | None = None
    """The key that holds a row's answer, if it is not `completion`."""
    max_length: PositiveInt | None = None
    """Cut rows to this many tokens. The default is 2048, or the model's context if shorter."""

    @property
    def columns(self) -> tuple[str, str] | None:
        if self.prompt_column is None and self.completion_column is None:
            return None
        columns = self.prompt_column or "prompt", self.completion_column or "completion"
        if columns[0] == columns[1]:
            raise OptionError({"completion_column": "must differ from the prompt's column."})
        return columns


@contextmanager
def model_half() -> Iterator[None]:
    for package in ("torch", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise InputError(f"This needs {package}. {install_hint('train')}")
    from afinar.nn.loading import running_models

    with running_models():
        yield
