"""bitsandbytes' 4-bit weights, as transformers saves and loads them.

`X.weight` holds the codes. Tensors named `X.weight.*` hold the scales and the tables of levels,
and one of them is a JSON document with the shape and the remaining numbers.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from afinar import limits
from afinar.checkpoint import Array, DType, Encoding, Json, Tensor
from afinar.checkpoint.dtypes import FLOAT32, FLOATS, UINT8
from afinar.checkpoint.layers import is_conv1d
from afinar.checkpoint.side_files import parse_json
from afinar.checkpoint.views import transposed
from afinar.codecs import flat, nf4
from afinar.codecs.nf4 import Nf4
from afinar.errors import InputError
from afinar.formats.huggingface.linear_layers import Layers

_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_STORED_AS = {nf4.SCALES: "absmax", nf4.NESTED_SCALES: "nested_absmax"}
_LONGEST_FLOAT = 24


def split(name: str, tensor: Tensor, encoding: Encoding, scheme: Nf4) -> dict[str, Tensor]:
    """The tensors that stand for one weight."""
    if ".dt_proj." in name:
        raise InputError(
            f"transformers uses {name} outside its layer, and cannot run it as nf4. Leave it as it "
            "is with --tensor-type dt_proj=keep."
        )
    parts = encoding.parts
    stored = {
        suffix: flat.reshaped(parts[key], (parts[key].size,))
        for key, suffix in _STORED_AS.items()
        if key in parts
    }
    stored["quant_map"] = Tensor.of(nf4.LEVELS, tensor.label)
    state: Json = {
        "quant_type": "nf4",
        "blocksize": scheme.block_size,
        "dtype": tensor.dtype.name,
        "shape": tensor.shape[::-1] if encoding.transposed else tensor.shape,
    }
    if scheme.double:
        stored["nested_quant_map"] = Tensor.of(nf4.NESTED_LEVELS, tensor.label)
        state |= {"nested_blocksize": nf4.NESTED_BLOCK, "nested_dtype": "float32"}
        state["nested_offset"] = 0
    # The file is laid out before the offset is known, so spaces keep room for its digits.
    length = len(json.dumps(state)) + _LONGEST_FLOAT

    def read_state(rows: slice) -> Array:
        offset = {"nested_offset": parts[nf4.OFFSET].read(rows).item()} if scheme.double else {}
        return np.frombuffer(json.dumps(state | offset).ljust(length).encode(), np.uint8)[None]

    stored["quant_state.bitsandbytes__nf4"] = Tensor((length,), UINT8, read_state, tensor.label)
    return {name: parts[nf4.CODES]} | {f"{name}.{suffix}": part for suffix, part in stored.items()}


def configuration(scheme: Nf4, dtype: DType, layers: Layers) -> Json:
    """transformers skips each layer whose name starts or ends with a listed one, such as
    `pre_classifier` for `classifier`. It also reads them as regular expressions."""
    quantized = layers.names(layers.quantized)
    skipped = [
        f"{name}$" if any(q.endswith(name) or q.startswith(f"{name}.") for q in quantized) else name
        for name in layers.names(layers.plain)
    ]
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": scheme.double,
        "bnb_4bit_compute_dtype": dtype.name,
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": [*skipped, *filter(None, [layers.tied])],
    }


def join(stored: Mapping[str, Tensor], config: Json) -> dict[str, Tensor]:
    """One tensor in place of each weight's set."""
    tensors = dict(stored)
    for match in filter(None, map(_STATE.fullmatch, stored)):
        name, described = match[1], tensors.pop(match[0])
        state = parse_json(described.read(slice(0, described.height)).tobytes(), described.label)
        try:
            tensor = _take(tensors, name, state)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{described.label} does not fit its weight: {cause}.") from None
        is_across = len(tensor.shape) == 2 and is_conv1d(name, config)
        tensors[name] = transposed(tensor) if is_across else tensor
    return tensors


def _take(tensors: dict[str, Tensor], name: str, state: Json) -> Tensor:
    shape = tuple(state["shape"])
    scheme = Nf4(state["blocksize"], double="nested_offset" in state)
    limits.AXES.check(len(shape), "it")
    if not all(type(n) is int and 0 < n < 2**63 for n in (*shape, scheme.block_size)):
        raise ValueError(f"the shape is {list(shape)}, in blocks of {scheme.block_size}")
    if scheme.block_size % 2 or (scheme.double and state["nested_blocksize"] != nf4.NESTED_BLOCK):
        raise ValueError("its block sizes are not bitsandbytes' own")
    parts = {nf4.CODES: _as_bytes(tensors[name]), nf4.SCALES: tensors.pop(f"{name}.absmax")}
    tables = [tensors.pop(f"{name}.quant_map")]
    if scheme.double:
        parts[nf4.NESTED_SCALES] = tensors.pop(f"{name}.nested_absmax")
        parts[nf4.OFFSET] = Tensor.of(np.array([float(state["nested_offset"])], np.float32), name)
        tables.append(tensors.pop(f"{name}.nested_quant_map"))
    sizes = {key: (part.size, part.dtype) for key, part in parts.items()}
    table_sizes = [(table.shape, table.dtype) for table in tables]
    expected = [((16,), FLOAT32), ((256,), FLOAT32)][: len(tables)]
    if sizes != nf4.part_sizes(shape, scheme) or table_sizes != expected:
        raise ValueError(f"the codes and scales are not those of {math.prod(shape):,} values")
    levels = [table.values(slice(0, 1))[0] for table in tables]
    tensor = nf4.decode(parts, shape, FLOATS[state["dtype"]], scheme, *levels)
    encoding = Encoding(scheme.name.replace("nf4", state["quant_type"]), parts)
    return replace(tensor, encoding=encoding)


def _as_bytes(codes: Tensor) -> Tensor:
    """For sharded training, bitsandbytes can keep the codes' bytes in a tensor of floats."""
    shape = (codes.height, codes.width * codes.dtype.itemsize)
    return Tensor(shape, UINT8, lambda rows: codes.read(rows).view(np.uint8), codes.label)
