"""What `convert` does besides loading and saving."""

import os
from collections.abc import Mapping
from dataclasses import replace

from afinar.adapters.config import is_adapter
from afinar.adapters.qlora import quantized_base
from afinar.checkpoint import Checkpoint, DType
from afinar.checkpoint.mapping import derive
from afinar.checkpoint.side_files import CONFIG
from afinar.errors import InputError, OptionError
from afinar.formats.loading import ModelSource, load, open_source, recorded_base
from afinar.formats.table import FOLDER

WITH_SIDE_FILES = (FOLDER, "gguf")


def cast(model: Checkpoint, dtype: DType) -> Checkpoint:
    """`astype`, as an operation that the output records."""
    result, record = model.astype(dtype), {"dtype": dtype.name}
    return derive(
        "convert", [model], record, tensors=result.tensors, files=result.files, name=model.name
    )


def stored_adapter(
    source: ModelSource, key: str | None, base: ModelSource | None, target: str
) -> Checkpoint:
    """The adapter as it is stored. GGUF's names and layout come from its base's config."""
    if isinstance(source, Mapping):
        adapter = load(source, key=key)
    else:
        adapter = open_source(os.fspath(source), key)
    if not is_adapter(adapter):
        raise OptionError({"as_adapter": f"needs an adapter, and {adapter.name} is not one."})
    if target == FOLDER:
        return adapter
    try:
        base = recorded_base(adapter.name, adapter) if base is None else base
    except InputError:
        raise OptionError({"base": f"is required: {adapter.name}'s cannot be found."}) from None
    base = load(base)
    if CONFIG not in base.files:
        raise InputError(f"{base.name} has no {CONFIG}, which a GGUF adapter is laid out by.")
    warning = (
        f"{adapter.name} was trained on NF4 weights, and llama.cpp will apply it to others. "
        "For the model as it was trained, convert without --as-adapter."
    )
    return replace(
        adapter,
        warnings=(*adapter.warnings, warning) if quantized_base(adapter) else adapter.warnings,
        files=adapter.files.replacing({CONFIG: base.files[CONFIG]}),
        sources=adapter.sources | base.sources,
    )
