"""Opening a model to describe it: as it is stored, and even if afinar cannot compute with it."""

import os
from collections.abc import Mapping
from dataclasses import replace

from afinar.analysis.description import InspectReport, describe
from afinar.analysis.identity import identity_of, read_gguf
from afinar.checkpoint import Checkpoint
from afinar.errors import InputError
from afinar.formats import table
from afinar.formats.huggingface import quantized
from afinar.formats.loading import ModelSource, load, stored_format
from afinar.formats.references import locate, split_reference


def inspect_model(source: ModelSource, *, key: str | None, stats: bool) -> InspectReport:
    format = stored_format(source)
    if isinstance(source, Mapping) or len(split_reference(os.fspath(source))) > 1:
        model = load(source, key=key)
        return describe(model, format, identity_of(model), stats=stats)
    path, origin = locate(os.fspath(source))
    if format == "gguf" and key is None:
        model, identity = read_gguf(path)
    else:
        model = _decoded_if_possible(table.read_stored(path, key))
        identity = identity_of(model)
    model = replace(model, name=os.fspath(source), provenance=origin | model.provenance)
    return describe(model, format, identity, stats=stats)


def _decoded_if_possible(stored: Checkpoint) -> Checkpoint:
    """Nothing is computed from the codes here, so an unknown scheme is no reason to refuse."""
    try:
        return quantized.regroup(stored)
    except InputError as error:
        warning = f"{error} The figures are those of its codes and scales, not of its weights."
        return replace(stored, warnings=(*stored.warnings, warning))
