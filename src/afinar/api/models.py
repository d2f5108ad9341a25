"""Models as Python has them: torch modules and reports on the way in, torch's own on the way out.

Commands see only what `formats.loading` opens, which is a name or a mapping of tensors.
"""

import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from afinar.adapters.config import is_adapter
from afinar.adapters.folding import fold
from afinar.api.require_torch import require_torch
from afinar.checkpoint import Checkpoint
from afinar.errors import InputError
from afinar.formats import loading
from afinar.formats.loading import ModelSource
from afinar.printing import Written
from afinar.wording import brief

if TYPE_CHECKING:
    import torch

W = TypeVar("W", bound=Written)


class Module(Protocol):
    """A torch module, for type checkers that have no torch."""

    def state_dict(self) -> Mapping[str, Any]: ...


AnyModel = ModelSource | Module

_bases: dict[int, ModelSource] = {}
"""By a report's identity. An attribute would keep the report from being pickled."""


def is_model(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Mapping) or _is_module(value)


def _is_module(value: object) -> bool:
    """By name: torch may not be imported, or another thread may be halfway through it."""
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(value).__mro__)


def remembering_base(report: W, base: ModelSource) -> W:
    """An adapter cannot name a base that is in memory, so its report stands for both."""
    if isinstance(base, Mapping):
        _bases[id(report)] = base
        weakref.finalize(report, _bases.pop, id(report))
    return report


def as_source(value: Any, *, adapter_alone: bool = False) -> ModelSource:
    if isinstance(value, Written):
        path, base = os.fspath(value), _bases.get(id(value))
        if base is None or adapter_alone or not is_adapter(adapter := loading.open_source(path)):
            return path
        return replace(fold(loading.load(base), adapter), name=path)
    if _is_module(value):
        return _opened(value, adapter_alone)
    if not is_model(value):
        raise InputError(
            f"{brief(value)} is not a path, a hub id, a mapping of tensors or a torch module."
        )
    source: ModelSource = value
    return source


def _opened(module: object, adapter_alone: bool) -> Checkpoint:
    with require_torch():
        from afinar.nn import live

        if not adapter_alone:
            return live.from_module(module)
        if len(adapters := live.adapters_of(module)) != 1:
            raise InputError(f"This needs one active adapter, and the model has {len(adapters)}.")
        return adapters[0]


def load(
    model: AnyModel, *, key: str | None = None, original_base: bool = False, tokenizer: Any = None
) -> Checkpoint:
    """Open a model lazily: only headers are read, and a module's weights are not copied.

    `model` is a file, a folder, a hub id with an optional `@revision`, `MODEL+ADAPTER`, a bare
    adapter (its recorded base with itself folded in), a mapping of arrays or torch tensors, a
    transformers or PEFT model, or the report of a command that wrote a model.

    `key` chooses among the state dicts of a PyTorch training checkpoint. An adapter that was
    trained on a quantized base is folded onto those rounded weights, unless `original_base`.
    `tokenizer`, one of transformers' tokenizers or processors, takes the place of the model's own.
    """
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise InputError(f"tokenizer should be one of transformers', and is {brief(tokenizer)}.")
    opened = loading.load(as_source(model), key=key, original_base=original_base)
    if tokenizer is None:
        return opened
    with require_torch():
        from afinar.nn.live import tokenizer_files

        given = tokenizer_files(tokenizer)
    return replace(opened, files=opened.files.with_tokenizer_of(given).replacing(given))


def to_state_dict(model: AnyModel) -> "dict[str, torch.Tensor]":
    """Compute a model as torch tensors on the CPU, under the names and in the dtypes that it is
    stored with. Quantized weights are decoded, and tied names share one tensor."""
    with require_torch():
        from afinar.nn import live

        return live.to_state_dict(_prepared(model))


def to_transformers(model: AnyModel, *, dtype: "torch.dtype | None" = None) -> Any:
    """Compute a model as one of transformers', on the CPU. The default `dtype` is its own."""
    with require_torch():
        from afinar.nn import live

        return live.to_module(_prepared(model), dtype)


def _prepared(model: AnyModel) -> Checkpoint:
    opened = load(model)
    opened.prepare()
    return opened
