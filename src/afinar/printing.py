"""What every report has besides its fields: it shows itself as the command line would show it."""

import importlib
from typing import Any

from afinar.errors import InputError


class Printable:
    def __str__(self) -> str:
        return str(_renderer().as_text(self))

    def _repr_html_(self) -> str:
        return str(_renderer().as_html(self))

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """IPython's own text would be the dataclass's repr, with every tensor or step."""
        return {"text/plain": str(self)}


class Written(Printable):
    """The report of a model that was written. It stands for that model, as its path does."""

    output: str
    dry_run: bool

    def __fspath__(self) -> str:
        if self.dry_run:
            raise InputError("This is the report of a dry run or a preview, which wrote no model.")
        return self.output


def _renderer() -> Any:
    """Reports are made far below the command line, so it is found by name, and only when needed."""
    return importlib.import_module("afinar.cli.rendering")
