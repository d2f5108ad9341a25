"""Quantized folders as transformers loads them, where a weight is its codes beside their scales."""

import re
from dataclasses import replace

from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.checkpoint.dtypes import FLOATS, is_minifloat
from afinar.checkpoint.names import natural_order
from afinar.checkpoint.side_files import CONFIG, dump_json
from afinar.codecs import schemes
from afinar.codecs.fp8 import Fp8
from afinar.codecs.integer_grid import Grid
from afinar.codecs.nf4 import Nf4
from afinar.errors import InputError, refuse_any
from afinar.formats.huggingface import bitsandbytes, compressed_tensors, linear_layers, mxfp4, vllm
from afinar.formats.huggingface.expert_layouts import with_codes_apart

BLOCK = "quantization_config"
_BLOCK_NAMES = (BLOCK, "compression_config", "quantization")
_METHODS = ("bitsandbytes", "compressed-tensors", "fp8", "fbgemm_fp8", mxfp4.METHOD)
_OF_ACTIVATIONS = re.compile(
    r"(^|\.)((input|output|q|k|v|kv)_(scale|zero_point)|input_scale_ub|scale_input)$"
    r"|[._]activation_scale$"
)
_TELLTALE = re.compile(
    r"(^|\.)(qweight|qzeros|SCB|weight_packed|weight_global_scale|weight\.absmax)$"
)
_SCALE = re.compile(r"(^|\.)(weight_scale(_inv|_2)?|weight_zero_point)$")
_READABLE = (
    "afinar decodes GGUF, bitsandbytes' 4 bits, compressed-tensors' integers, FP8 and MXFP4."
)


def regroup(model: Checkpoint) -> Checkpoint:
    """The model with one logical tensor for each weight. Codes must never pass for weights."""
    declared = _declared(model.config)
    dtype = FLOATS.get(str(model.config.get("dtype") or model.config.get("torch_dtype")))
    try:
        tensors = compressed_tensors.join(bitsandbytes.join(model, model.config), declared, dtype)
    except (AttributeError, TypeError, LookupError):
        raise InputError(f"The {BLOCK} in {CONFIG} is malformed.") from None
    if declared.get("quant_method") == mxfp4.METHOD:
        tensors = mxfp4.join(tensors)
    is_quantized = bool(declared) or tensors.keys() != set(model)
    refuse_any(
        [name for name, tensor in tensors.items() if _is_stray(name, tensor, is_quantized)],
        "The model is quantized in a way that afinar cannot decode, as these tensors show",
        _READABLE,
    )
    if not is_quantized:
        return model
    kept = sorted((name for name in tensors if not _OF_ACTIVATIONS.search(name)), key=natural_order)
    files = model.files
    if declared:
        files = files.replacing({CONFIG: dump_json(_without_block(model.config))})
    return replace(model, tensors={name: tensors[name] for name in kept}, files=files)


def _declared(config: Json) -> Json:
    """The config's account of its quantization, if afinar can follow it."""
    places = [config, *(inner for inner in config.values() if isinstance(inner, dict))]
    blocks = (place.get(key) for place in places for key in _BLOCK_NAMES)
    declared = next((block for block in blocks if block and isinstance(block, dict)), {})
    method = declared.get("quant_method", "bitsandbytes" if "load_in_4bit" in declared else None)
    sparsity = declared.get("sparsity_config")
    if declared.get("load_in_8bit"):
        method = "bitsandbytes' 8 bits"
    elif declared.get("transform_config"):
        method = f"{method} with rotated weights"
    elif isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        method = f"{method} with sparse storage"
    if declared and method not in _METHODS:
        raise InputError(
            f"The model is quantized with {method or 'an unnamed scheme'}, which afinar cannot "
            f"decode. {_READABLE}"
        )
    return declared


def _without_block(config: Json) -> Json:
    return {
        key: _without_block(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key in _BLOCK_NAMES and isinstance(value, dict))
    }


def _is_stray(name: str, tensor: Tensor, is_quantized: bool) -> bool:
    """Whether a tensor is codes or scales that no weight has claimed."""
    is_codes = is_minifloat(tensor.dtype) or (
        tensor.dtype.kind in "iu" and name.endswith(".weight")
    )
    return bool(_TELLTALE.search(name) or (is_quantized and (is_codes or _SCALE.search(name))))


def ungroup(model: Checkpoint) -> Checkpoint:
    """The plain tensors and the config that transformers needs to load a quantized model."""
    model = with_codes_apart(model)
    model = model.listing(alias for alias in model.aliases if model[alias].encoding)
    layers = linear_layers.of(model)
    tensors: dict[str, Tensor] = {}
    grids: dict[str, Grid | Fp8] = {}
    block: Json = {}
    for name, tensor in model.items():
        codec = schemes.named(tensor.stored_as)
        if tensor.encoding and isinstance(codec, Nf4):
            tensors |= bitsandbytes.split(name, tensor, tensor.encoding, codec)
            block = block or bitsandbytes.configuration(codec, tensor.dtype, layers)
        elif tensor.encoding and isinstance(codec, Grid):
            tensors |= compressed_tensors.split(name, tensor, tensor.encoding, codec)
            grids[name.removesuffix(".weight")] = codec
        elif tensor.encoding and isinstance(codec, Fp8):
            tensors |= compressed_tensors.split_floats(name, tensor.encoding, codec)
            grids[name.removesuffix(".weight")] = codec
        else:
            tensors[name] = tensor
    block = block or compressed_tensors.configuration(grids, layers)
    return replace(
        model,
        tensors=tensors,
        files=model.files.updating(CONFIG, {BLOCK: block}),
        warnings=(*model.warnings, *vllm.warnings(grids, layers.plain)),
    )
