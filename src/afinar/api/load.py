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
from afinar.api.options import Model
from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.checkpoint.side_files import ADAPTER_CONFIG
from afinar.errors import InputError
from afinar.formats import table
from afinar.storage import hub

_NARROW_FLOATS = {
    name: getattr(ml_dtypes, name) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
}
"""The torch types that NumPy cannot take directly."""


def load(model: Model, *, key: str | None = None, original_base: bool = False) -> Checkpoint:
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


def _from_reference(
    reference: str, key: str | None, original_base: bool, within: tuple[set[Path], ...]
) -> Checkpoint:
    """`within` has the files of each adapter whose base is being sought."""
    first, *others = split_reference(reference)
    opened = open_source(first, key)
    adapters = [open_source(name) for name in others]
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


def split_reference(reference: str, root: Path = Path()) -> list[str]:
    """`MODEL+ADAPTER` as its parts. A path that exists under `root` wins, plus signs and all."""
    pieces = reference.split("+")
    lengths = range(len(pieces), 0, -1)
    length = next((n for n in lengths if exists(root / as_path("+".join(pieces[:n])))), 1)
    first, rest = "+".join(pieces[:length]), pieces[length:]
    return [first, *split_reference("+".join(rest), root)] if rest else [first]


def locate(source: str) -> tuple[Path, Json]:
    """Where one file, folder or hub model is, and how provenance names it."""
    if not source:
        raise InputError("A model's name is empty. Write MODEL or MODEL+ADAPTER.")
    path = as_path(source)
    if exists(path):
        return path, {"path": path.absolute().name}
    hub_id = hub.parse(source)
    looks_local = table.has_model_suffix(path) or (len(path.parts) > 1 and exists(path.parent))
    if hub_id is None or looks_local:
        raise InputError(f"{source} does not exist.")
    path = hub.fetch(*hub_id)
    return path, {"model": hub_id[0], "revision": path.name}


def exists(path: str | Path) -> bool:
    """Path.exists would raise on a name that is too long."""
    return os.path.exists(path)  # noqa: PTH110


def as_path(name: str | Path) -> Path:
    """A name from a user or a file. One that the locale cannot spell is taken to be in UTF-8."""
    if "\0" in str(name):
        raise InputError(f"{str(name)!r:.80} cannot be a name, since it holds a NUL.")
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        name = os.fsdecode(str(name).encode(errors="replace"))
    # Path.expanduser would raise on a name such as ~old.pt, which is no user's home.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def open_source(source: str, key: str | None = None) -> Checkpoint:
    """One file, folder or hub model as it is stored, even if it is an adapter."""
    path, identity = locate(source)
    opened = table.read(path, key)
    return replace(opened, name=source, provenance=identity | opened.provenance)


def stored_format(model: Model) -> str:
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
    if not base or base == source or not (exists(base) or hub.parse(base.split("+")[0])):
        raise InputError(
            f"{source} is an adapter, and its base ({base or 'not recorded'}) cannot be found. "
            f"Name the base: MODEL+{source}."
        )
    return f"{base}@{revision}" if revision and not exists(base) else str(base)


def _from_mapping(values: Mapping[str, Any]) -> Checkpoint:
    tensors = {name: _as_tensor(name, value) for name, value in values.items()}
    return Checkpoint(tensors, name="a state dict", provenance={"path": None})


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
