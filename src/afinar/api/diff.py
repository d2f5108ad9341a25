"""Comparing two models."""

from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated

import pydantic

from afinar.analysis.comparison import compare
from afinar.analysis.diff_page import write_diff_page
from afinar.analysis.differences import DiffReport
from afinar.analysis.page import check_page_path
from afinar.api.options import COMMA_SEPARATED, Model, command, options
from afinar.api.save import claiming_output
from afinar.errors import OptionError
from afinar.formats.loading import load, stored_format
from afinar.formats.table import PYTORCH


@options
class DiffOptions:
    first: Model
    """The model that differences are measured from."""
    second: Model
    """The model to compare with it."""
    _: KW_ONLY
    base: Model | None = None
    """Also compare the changes that the two made to this model: their task vectors."""
    threshold: pydantic.NonNegativeFloat = 1e-5
    """A tensor counts as changed if mean|a - b| / mean|a| is above this."""
    values: bool = True
    """Compare values. Without them, only headers are read."""
    max_tensors: pydantic.PositiveInt | None = None
    """Compare the values of only this many tensors."""
    key: Annotated[list[str] | None, COMMA_SEPARATED] = None
    """Which state dict to take from a PyTorch checkpoint; or one for each, such as model,ema."""
    html: Path | None = None
    """Also write the comparison to this file, as a page that works offline."""
    check: bool = False
    """Exit with status 3 if the tensors' names, shapes or values differ."""

    def __post_init__(self) -> None:
        for name in ("base", "threshold", "max_tensors"):
            if not self.values and getattr(self, name) != getattr(DiffOptions, name):
                raise OptionError({name: "applies only when values are compared."})
        if self.key is not None and len(self.key) not in (1, 2):
            raise OptionError({"key": "takes one key, or one for each of the two models."})
        if self.html:
            check_page_path(self.html)


@command(DiffOptions)
@claiming_output
def diff(options: DiffOptions) -> DiffReport:
    """Compare two models of any formats, streaming, with quantized tensors decoded."""
    first_key, second_key = _keys(options)
    report = compare(
        load(options.first, key=first_key),
        load(options.second, key=second_key),
        base=None if options.base is None else load(options.base),
        threshold=options.threshold,
        limit=options.max_tensors if options.values else 0,
        check=options.check,
    )
    if options.html:
        write_diff_page(options.html, report)
    return report


def _keys(options: DiffOptions) -> list[str | None]:
    """A lone key goes to whichever models are PyTorch files."""
    keys = options.key or ["", ""]
    if len(keys) == 1:
        fits = [stored_format(model) == PYTORCH for model in (options.first, options.second)]
        if not any(fits):
            raise OptionError({"key": "chooses a part of a PyTorch file, and neither is one."})
        keys = [keys[0] if fit else "" for fit in fits]
    return [key or None for key in keys]
