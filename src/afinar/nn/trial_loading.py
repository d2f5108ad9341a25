"""Asking transformers, before any work, whether it could load a quantized folder.

That turns on each family's code: how it names its layers, which are `nn.Linear`, and whether its
initialiser reaches for a weight that is now codes. So the model is built, with no memory behind it.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from afinar.checkpoint import Checkpoint, Json
from afinar.checkpoint.names import split_layer
from afinar.errors import refuse_any
from afinar.nn.loading import BUILDING, running_models, skeleton_of, stored_names

_SKIPPED = "llm_int8_skip_modules"
"""A key of bitsandbytes' block. Any other block is compressed-tensors'."""


def check(model: Checkpoint, block: Json) -> bool:
    """`block` is the folder's quantization_config. False if transformers has no such model."""
    try:
        with running_models():
            skeleton = skeleton_of(model, getattr(transformers, model.config["architectures"][0]))
    except Exception:  # a class of the model's own, or a config that even unquantized would fail
        return False
    if _SKIPPED in block:  # to which the class adds its own
        block = block | {_SKIPPED: [*block[_SKIPPED], *(skeleton._keep_in_fp32_modules or ())]}
    stored = stored_names(model, skeleton)
    problems = list(_misfits(model, block, skeleton, stored))
    if not problems and _SKIPPED not in block:
        problems = _initialising(model, skeleton, stored)
    refuse_any(
        problems,
        f"transformers could not load this folder as {type(skeleton).__name__}",
        "Keep such layers with --tensor-type PATTERN=keep, choose another --type, or write a "
        ".safetensors file, which afinar reads.",
    )
    return True


def _misfits(
    model: Checkpoint, block: Json, skeleton: Any, stored: dict[str, str]
) -> Iterator[str]:
    tied = {*skeleton.all_tied_weights_keys, *skeleton.all_tied_weights_keys.values()}
    for name, module in skeleton.named_modules():
        expected = _group(block, name) if _takes_codes(block, module) else None
        if (own := stored.get(f"{name}.weight")) is None:
            if expected and (f"{name}.weight" in tied or split_layer(name)):
                yield f"{name} shares its weight, or is made of others"
            continue
        is_coded = model[own].encoding is not None
        written = _group(block, own.removesuffix(".weight")) if is_coded else None
        if is_coded and not _takes_codes(block, module):
            yield f"{own} is a {type(module).__name__}'s, which cannot hold codes"
        elif expected != written or (is_coded and not expected):
            yield f"{own}, which it calls {name}, would be taken for another type"


def _takes_codes(block: Json, module: Any) -> bool:
    if _SKIPPED not in block:
        return isinstance(module, torch.nn.Linear)
    return type(module) is torch.nn.Linear or isinstance(module, Conv1D)


def _group(block: Json, module: str) -> str | None:
    """The scheme that the config gives a linear layer of this name, if any."""
    if _SKIPPED in block:
        return "nf4" if should_convert_module(module, block[_SKIPPED]) else None
    patterns = (entry[3:] for entry in block["ignore"] if entry.startswith("re:"))
    if module in block["ignore"] or any(re.match(pattern, module) for pattern in patterns):
        return None
    groups = block["config_groups"].items()
    fitting = (key for name in (module, "Linear") for key, g in groups if name in g["targets"])
    return next(fitting, None)


def _initialising(model: Checkpoint, skeleton: Any, stored: dict[str, str]) -> list[str]:
    """compressed-tensors takes `weight` away, and the loader then runs the initialisers."""
    for name, module in skeleton.named_modules():
        if (own := stored.get(f"{name}.weight")) and model[own].encoding:
            del module.weight
            module.stored_name = own
        module._is_hf_initialized = False
    try:
        with running_models(), BUILDING:
            skeleton.initialize_weights()
    except AttributeError as error:
        culprit = getattr(error.obj, "stored_name", "the quantized ones")
        return [f"its code needs the weight of layers such as {culprit}"]
    return []
