"""Describing a model."""

from dataclasses import KW_ONLY

from afinar.analysis.description import InspectReport
from afinar.analysis.inspection import inspect_model
from afinar.api.options import Model, command, options
from afinar.storage.hub_models import headers_only


@options
class InspectOptions:
    model: Model
    """The model to describe. An adapter is described by itself, without its base."""
    _: KW_ONLY
    stats: bool = False
    """Read the values too, for their range, mean, deviation, sparsity and NaN counts."""
    key: str | None = None
    """Which state dict to take from a PyTorch checkpoint that has several."""


@command(InspectOptions)
def inspect(options: InspectOptions) -> InspectReport:
    """Describe a model from its headers."""
    with headers_only(not options.stats):
        return inspect_model(options.model, key=options.key, stats=options.stats)
