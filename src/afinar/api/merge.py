"""Merging models."""

from dataclasses import KW_ONLY
from typing import Annotated

from afinar.api.load import load
from afinar.api.options import COMMA_SEPARATED, Model, Models, Share, command, options
from afinar.api.quantize import quantize
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.dtypes import parse_float
from afinar.merging import engine
from afinar.merging.methods import METHODS


@options
class MergeOptions:
    models: Models
    """The models to merge."""
    _: KW_ONLY
    method: str
    """How to merge."""
    base: Model | None = None
    """The model that the others were tuned from."""
    weights: Annotated[list[float] | None, COMMA_SEPARATED] = None
    """A weight for each model, such as 0.7,0.3."""
    density: Share | None = None
    """The share of each model's changes to keep."""
    dtype: str | None = None
    """Store floats as this type."""
    quantize: str | None = None
    """Quantize the result to this type, in the same pass."""


@command(MergeOptions)
def merge(options: MergeOptions) -> Checkpoint:
    """Merge models. Nothing is computed until the result is saved or read."""
    method = METHODS[options.method]
    density = {} if options.density is None else {"density": options.density}
    weights = options.weights or [1.0] * len(options.models)
    merged = engine.merge(
        [load(model) for model in options.models],
        None if options.base is None else load(options.base),
        options.method,
        [{**method.own, "weight": weight, **density} for weight in weights],
        method.shared,
    )
    if options.dtype:
        merged = merged.astype(parse_float(options.dtype))
    return quantize(merged, options.quantize) if options.quantize else merged
