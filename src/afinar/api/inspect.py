"""Describing a model."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, replace

from afinar.analysis.description import InspectReport, describe
from afinar.analysis.identity import identity_of, read_gguf
from afinar.api.options import Model, command, options
from afinar.checkpoint import Checkpoint
from afinar.errors import InputError
from afinar.formats import table
from afinar.formats.huggingface import quantized
from afinar.formats.loading import load, stored_format
from afinar.formats.references import locate, split_reference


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
    source, format = options.model, stored_format(options.model)
    if isinstance(source, Mapping) or len(split_reference(os.fspath(source))) > 1:
        model = load(source, key=options.key)
        return describe(model, format, identity_of(model), stats=options.stats)
    path, origin = locate(os.fspath(source))
    if format == "gguf" and options.key is None:
        model, identity = read_gguf(path)
    else:
        model = _decoded_if_possible(table.read_stored(path, options.key))
        identity = identity_of(model)
    model = replace(model, name=os.fspath(source), provenance=origin | model.provenance)
    return describe(model, format, identity, stats=options.stats)


def _decoded_if_possible(stored: Checkpoint) -> Checkpoint:
    """Nothing is computed from the codes here, so an unknown scheme is no reason to refuse."""
    try:
        return quantized.regroup(stored)
    except InputError as error:
        warning = f"{error} The figures are those of its codes and scales, not of its weights."
        return replace(stored, warnings=(*stored.warnings, warning))
