"""The safetensors format: a length, a JSON header, then the tensors' bytes.

Written by hand because the library neither reads row ranges without mapping the file, nor writes
a file whose tensors are not all in memory.
"""

import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from afinar import limits
from afinar.checkpoint import Array, Checkpoint, DType, Tensor
from afinar.checkpoint.dtypes import FLOAT4, UINT8, bits_in
from afinar.checkpoint.names import natural_order
from afinar.checkpoint.side_files import parse_json
from afinar.codecs import flat
from afinar.errors import InputError
from afinar.formats import encodings, provenance
from afinar.storage.disk import FilePlan, InputFile

_DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F6_E2M3": np.dtype(ml_dtypes.float6_e2m3fn),
    "F6_E3M2": np.dtype(ml_dtypes.float6_e3m2fn),
    "F4": FLOAT4,
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"


def recognises(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def read(path: Path) -> Checkpoint:
    stored, metadata = read_tensors(path)
    joined = encodings.join(stored, metadata, path)
    tensors = {name: joined[name] for name in sorted(joined, key=natural_order)}
    return Checkpoint(
        tensors,
        provenance=provenance.recalled(metadata.get(provenance.METADATA_KEY)),
        sources=frozenset({path}),
        # The safetensors library notes a tensor's other names in the metadata.
        ties={key: name for key, name in metadata.items() if name in tensors and key != "format"},
    )


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's tensors and its free-form metadata."""
    file = InputFile(path)
    data_start = 8 + int.from_bytes(file.read(0, 8), "little")
    limits.HEADER.check(data_start, path)
    if data_start > file.size:
        raise InputError(f"{path} is truncated inside its header. Download or copy it again.")
    text = file.read(8, data_start - 8)
    header = parse_json(text, f"The header of {path}", whole_characters=True)
    metadata = header.pop(_METADATA, None)
    limits.TENSORS.check(len(header), path)

    tensors, spans = {}, []
    for name in sorted(header, key=natural_order):
        shape, dtype, begin, end = _parse_entry(header[name], f"Tensor {name} in {path}")
        if bits_in(dtype) < 8:
            packed = file.tensor(name, data_start + begin, (end - begin, 1), UINT8)
            tensors[name] = _unpacked(packed, shape, dtype)
        else:
            tensors[name] = file.tensor(name, data_start + begin, shape, dtype)
        spans.append((begin, end, name))
    for (_, end, first), (begin, _, second) in itertools.pairwise(sorted(spans)):
        if begin < end:
            raise InputError(f"{path} is corrupt: tensors {first} and {second} overlap.")
    limits.check_tensors(tensors.values(), file.size, path)
    notes = metadata.items() if isinstance(metadata, dict) else ()
    return tensors, {key: text for key, text in notes if isinstance(text, str)}


def _parse_entry(entry: Any, label: str) -> tuple[tuple[int, ...], DType, int, int]:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 2**63 for number in (begin, end)
        ):
            limits.check_shape(shape, label)
            if code not in _DTYPES:
                raise InputError(f"{label} has dtype {code}, which afinar cannot read.")
            if 8 * (end - begin) != math.prod(shape) * bits_in(_DTYPES[code]):
                raise InputError(f"{label} is corrupt: {end - begin} bytes for {code} {shape}.")
            return tuple(shape), _DTYPES[code], begin, end
    raise InputError(f"{label} is corrupt: its header entry lacks a valid dtype, shape or offsets.")


def _unpacked(packed: Tensor, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Of two 4-bit floats in a byte, the first is in the low bits."""

    def span(start: int, stop: int) -> Array:
        if dtype != FLOAT4:
            raise InputError(
                f"{packed.label} is {dtype}, and safetensors does not define its order of bits."
            )
        pairs = packed.read(flat.covering(start, stop, 2))
        codes = np.hstack([pairs & 15, pairs >> 4]).ravel()
        return codes[start % 2 :][: stop - start].view(FLOAT4)

    return flat.tensor_of(shape, dtype, packed.label, span)


def _packed(tensor: Tensor) -> Tensor:
    elements = flat.elements(tensor)

    def span(start: int, stop: int) -> Array:
        codes = elements(2 * start, 2 * stop).view(np.uint8)
        return codes[::2] | codes[1::2] << 4

    return flat.tensor_of((tensor.nbytes, 1), UINT8, tensor.label, span, cost=2)


def plan(model: Checkpoint) -> FilePlan:
    record = {provenance.METADATA_KEY: provenance.record_text(model)}
    return plan_tensors(model, {**model.aliases, **record})


def plan_tensors(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> FilePlan:
    tensors, encoding = encodings.split(tensors)
    if _METADATA in tensors:
        raise InputError(f"safetensors keeps the name {_METADATA} for itself, and a tensor has it.")
    header: dict[str, Any] = {_METADATA: {"format": "pt", **metadata, **encoding}}
    placed, end = [], 0
    # Widest elements first keeps every tensor aligned, since the format allows no gaps.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if tensor.dtype not in _CODES:
            raise InputError(f"Tensor {name} is {tensor.dtype}, which safetensors cannot hold.")
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [end, end + tensor.nbytes],
        }
        placed.append((end, _packed(tensor) if bits_in(tensor.dtype) < 8 else tensor))
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = 8 + len(text)
    return FilePlan(
        start + end,
        [(0, len(text).to_bytes(8, "little") + text), *((start + at, t) for at, t in placed)],
    )
