"""Turning whatever names a model into a checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from afinar.adapters.config import is_adapter
from afinar.adapters.folding import fold
from afinar.adapters.qlora import quantized_base
from afinar.adapters.record import read_record
from afinar.checkpoint import Checkpoint, SideFiles, Tensor
from afinar.checkpoint.side_files import ADAPTER_CONFIG, TOKENIZER_CONFIG
from afinar.checkpoint.tying import shared_storage
from afinar.errors import InputError
from afinar.formats import mlx, table
from afinar.formats.huggingface import folder, ties
from afinar.formats.references import as_path, exists, locate, on_hub, split_reference
from afinar.storage import hub, safe_paths

ModelSource = str | os.PathLike[str] | Checkpoint | Mapping[str, Any]

_NARROW_FLOATS = {
    name: getattr(ml_dtypes, name) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
}
"""The torch types that NumPy cannot take directly."""


def load(model: ModelSource, *, key: str | None = None, original_base: bool = False) -> Checkpoint:
    """Open a model lazily: only headers are read.

    `model` is a file, a folder, a hub id with an optional `@revision`, `MODEL+ADAPTER`, a bare
    adapter (its recorded base with itself folded in), or a mapping of arrays or torch tensors.
    `key` chooses among the state dicts of a PyTorch training checkpoint. An adapter that was
    trained on a quantized base is folded onto those rounded weights, unless `original_base`.
    """
    if key is not None and isinstance(model, Mapping):
        raise InputError("key chooses a part of a PyTorch file, and this model is in memory.")
    if original_base and isinstance(model, Mapping):
        raise InputError("original_base is for folding an adapter, and this model is in memory.")
    if isinstance(model, Checkpoint):
        return model
    if isinstance(model, Mapping):
        return _from_mapping(model)
    return _from_reference(os.fspath(model), key, original_base, within=())


def load_side_files(model: ModelSource) -> Checkpoint:
    """A model for its tokenizer and config. Where those are files, it needs no weights."""
    if not isinstance(model, str | os.PathLike):
        return load(model)
    name, path = os.fspath(model), as_path(os.fspath(model))
    if not exists(path) and (reference := on_hub(name)) and not reference.path:
        path = hub.fetch(reference.repository, reference.revision).folder
    if safe_paths.is_file(path / TOKENIZER_CONFIG):
        return Checkpoint({}, folder.read_side_files(path), name=name)
    return load(model)


def _from_reference(
    reference: str, key: str | None, original_base: bool, within: tuple[set[Path], ...]
) -> Checkpoint:
    """`within` has the files of each adapter whose base is being sought."""
    first, *others = split_reference(reference)
    opened = open_source(first, key)
    adapters = [open_adapter(name) for name in others]
    if original_base and not any(is_adapter(a) and quantized_base(a) for a in (opened, *adapters)):
        raise InputError(
            f"original_base has no effect: {reference} has no adapter that was trained on NF4 "
            "weights."
        )
    if is_adapter(opened):
        if (own := {source.resolve() for source in opened.sources}) in within:
            raise InputError(f"{first}'s bases lead back to it. Name one: MODEL+{first}.")
        base = _from_reference(recorded_base(first, opened), None, False, (*within, own))
        opened = replace(fold(base, opened, original_base=original_base), name=first)
    for adapter in adapters:
        opened = fold(opened, adapter, original_base=original_base)
    return opened


def open_source(source: str, key: str | None = None) -> Checkpoint:
    """One file, folder or hub model as it is stored, even if it is an adapter."""
    path, identity = locate(source)
    opened = table.read(path, key)
    return replace(opened, name=source, provenance=identity | opened.provenance)


def open_adapter(source: str) -> Checkpoint:
    """As `open_source`, but a file of an adapter's weights takes the config beside it."""
    opened, config = open_source(source), locate(source)[0].parent / ADAPTER_CONFIG
    if opened.format == table.FOLDER or opened.files or not safe_paths.is_file(config):
        return opened
    safe_paths.check_inside(config, config.parent)
    files = SideFiles({ADAPTER_CONFIG: safe_paths.read_small(config)})
    return mlx.as_peft(replace(opened, files=files, sources=opened.sources | {config}))


def stored_format(model: ModelSource) -> str:
    """The format of the file or folder that a model starts from."""
    if isinstance(model, Mapping):
        return load(model).format
    return table.input_format(locate(split_reference(os.fspath(model))[0])[0])


def recorded_base(source: str, adapter: Checkpoint) -> str:
    """The model that the adapter at `source` was trained on."""
    # Our own record holds the way from the adapter to a local base, which works from any folder.
    relative = read_record(adapter).base_path
    if relative and exists(nearby := as_path(source).resolve() / as_path(relative)):
        return str(nearby.resolve())
    config = adapter.files.json(ADAPTER_CONFIG)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    # Without a revision, a longer name is more likely a path on the machine that trained it.
    remote = base and on_hub(base.split("+")[0])
    is_on_hub = remote and (revision or not remote.path)
    if not base or base == source or not (exists(base) or is_on_hub):
        raise InputError(
            f"{source} is an adapter, and its base ({base or 'not recorded'}) cannot be found. "
            f"Name the base: MODEL+{source}."
        )
    return f"{base}@{revision}" if revision and not exists(base) else str(base)


def _from_mapping(values: Mapping[str, Any]) -> Checkpoint:
    shared = shared_storage(values)
    tensors = {
        name: _as_tensor(name, value) for name, value in values.items() if name not in shared
    }
    model = Checkpoint(tensors, name="a state dict", provenance={"path": None}, ties=shared)
    return ties.owned_by_embedding(model)


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "detach"):  # a torch tensor, recognised without importing torch
        value = value.detach().cpu()
        if narrow := _NARROW_FLOATS.get(str(value.dtype).removeprefix("torch.")):
            value = value.float().numpy().astype(narrow)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" and array.dtype.name not in _NARROW_FLOATS:
        raise InputError(f"{name} is not a tensor of numbers: it holds {array.dtype}.")
    return Tensor.of(array, f"Tensor {name}")
