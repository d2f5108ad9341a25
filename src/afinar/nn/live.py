"""Between a checkpoint and a model that is in memory as a torch module."""

import copy
import json
import re
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from afinar.adapters.folding import fold
from afinar.checkpoint import Array, Checkpoint, SideFiles, Tensor
from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.side_files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, dump_json
from afinar.checkpoint.tying import shared_storage
from afinar.errors import InputError
from afinar.formats.huggingface import quantized, ties
from afinar.nn.loading import load_module
from afinar.wording import brief

_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
"""What PEFT puts into the names of the base's own parameters."""


def from_module(module: Any) -> Checkpoint:
    """The model as it now computes: a PEFT model's active adapters are folded in."""
    module = _unwrapped(module)
    model = _base_of(module)
    for adapter in adapters_of(module):
        # PiSSA and its like have already changed this base, so folding need not know of them.
        files = adapter.files.updating(ADAPTER_CONFIG, {"init_lora_weights": True})
        model = fold(model, replace(adapter, files=files))
    return model


def _unwrapped(module: Any) -> Any:
    """Without torch.compile's or data parallelism's wrapper."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def _base_of(module: Any) -> Checkpoint:
    """As `save_pretrained` would store it, without any adapter."""
    inner = module.get_base_model() if hasattr(module, "get_base_model") else module
    state = inner.state_dict()
    if names := "|".join(map(re.escape, getattr(module, "peft_config", ()))):
        added = re.compile(rf"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.({names})(\.|$)")
        state = {_WRAPPERS.sub("", key): t for key, t in state.items() if not added.search(key)}
    name = f"live {PurePath(getattr(inner, 'name_or_path', '') or type(inner).__name__).name}"
    if not isinstance(inner, transformers.PreTrainedModel):
        return ties.owned_by_embedding(_viewing(state, {}, name))

    config = copy.deepcopy(inner.config)
    config.architectures, config.dtype = [type(inner).__name__], inner.dtype
    files = {CONFIG: config.to_json_string().encode()}
    if inner.can_generate():
        files[GENERATION_CONFIG] = inner.generation_config.to_json_string().encode()
    model = _viewing(revert_weight_conversion(inner, state), files, name)
    return quantized.regroup(ties.as_configured(ties.owned_by_embedding(model)))


def adapters_of(module: Any) -> list[Checkpoint]:
    """Those that act in a PEFT model, or in a transformers model that has loaded some."""
    module = _unwrapped(module)
    if not (configs := getattr(module, "peft_config", None)):
        return []
    from peft import get_peft_model_state_dict
    from peft.tuners.tuners_utils import BaseTunerLayer

    if others := [each.peft_type.value for each in configs.values() if each.peft_type != "LORA"]:
        raise InputError(
            f"This model has a {others[0]} adapter, and afinar folds only LoRA. If PEFT can, "
            "call merge_and_unload() first."
        )
    layers = [layer for layer in module.modules() if isinstance(layer, BaseTunerLayer)]
    if any(layer.merged for layer in layers):
        raise InputError(
            "This model's adapter is merged, and still attached. Call unmerge_adapter() or "
            "merge_and_unload() first."
        )
    acting = (n for layer in layers if not layer.disable_adapters for n in layer.active_adapters)
    adapters = []
    for name in dict.fromkeys(acting):
        state = get_peft_model_state_dict(module, adapter_name=name, save_embedding_layers=False)
        config = json.loads(json.dumps(configs[name].to_dict(), default=sorted))  # it has sets
        adapters.append(_viewing(state, {ADAPTER_CONFIG: dump_json(config)}, name))
    return adapters


def _viewing(state: Mapping[str, Any], files: Mapping[str, bytes], name: str) -> Checkpoint:
    shared = shared_storage(state)
    tensors = {key: _view(t, f"Tensor {key} of {name}") for key, t in state.items()}
    owned = {key: tensor for key, tensor in tensors.items() if key not in shared}
    return Checkpoint(owned, SideFiles(files), name, {"path": None}, ties=shared)


def _view(tensor: torch.Tensor, label: str) -> Tensor:
    """Nothing is copied: rows leave the device when they are read."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta or hasattr(tensor, "full_tensor"):
        raise InputError(
            f"{label} is offloaded, sharded or not a tensor. Save the model, and give its folder."
        )
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    version = None if tensor.is_inference() else tensor._version

    def read(rows: slice) -> Array:
        part = tensor.reshape(view.height, view.width)[rows].cpu().contiguous()
        if version not in (None, tensor._version):
            raise InputError(f"{label} has changed since afinar.load. Load the model again.")
        return part.view(-1).view(torch.uint8).numpy().view(dtype).reshape(part.shape)

    view = Tensor(tuple(tensor.shape), dtype, read, label)
    return view


def tokenizer_files(tokenizer: Any) -> SideFiles:
    """What a tokenizer or a processor saves."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = filter(Path.is_file, sorted(Path(folder).rglob("*")))
        return SideFiles({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})


def to_state_dict(model: Checkpoint) -> dict[str, torch.Tensor]:
    state = {name: _in_own_dtype(tensor) for name, tensor in model.items()}
    return state | {alias: state[name] for alias, name in model.aliases.items()}


def _in_own_dtype(tensor: Tensor) -> torch.Tensor:
    """By way of bytes, since torch takes none of ml_dtypes' arrays."""
    values = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name), device="cpu")
    if tensor.size:
        rows = (
            values.view(-1).view(torch.uint8).numpy().view(tensor.dtype).reshape(-1, tensor.width)
        )
        tensor.map_tiles(lambda tile: np.copyto(rows[tile], tensor.stored(tile)))
    return values


def to_module(model: Checkpoint, dtype: torch.dtype | None) -> Any:
    """As `from_pretrained` would give it: of the class that the config names, ready to train."""
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"dtype should be torch.float32, bfloat16 or float16, not {brief(dtype)}.")
    names = map(str, model.config.get("architectures") or ())
    named = (getattr(transformers, name, None) for name in names)
    chosen = next((each for each in named if hasattr(each, "base_model_prefix")), None)
    module = load_module(model, dtype or _commonest_float(model), model_class=chosen)
    if GENERATION_CONFIG in model.files and module.can_generate():
        settings = model.files.json(GENERATION_CONFIG)
        module.generation_config = transformers.GenerationConfig.from_dict(settings)
    return module.requires_grad_()


def _commonest_float(model: Checkpoint) -> torch.dtype:
    sizes = Counter[str]()
    for tensor in model.values():
        sizes[tensor.dtype.name] += tensor.size if is_float(tensor.dtype) else 0
    name = max(("float32", "bfloat16", "float16"), key=sizes.__getitem__)
    dtype: torch.dtype = getattr(torch, name)
    return dtype
