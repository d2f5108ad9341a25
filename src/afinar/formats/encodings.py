"""afinar's own way to keep quantized tensors in a safetensors file: see docs/quantization.md.

Each part of a tensor is stored as `NAME:PART`, and one metadata entry says what the parts encode.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from afinar import limits
from afinar.checkpoint import Json, Tensor
from afinar.checkpoint.dtypes import FLOATS
from afinar.checkpoint.side_files import parse_json
from afinar.checkpoint.views import regrouped, transposed
from afinar.codecs import schemes
from afinar.errors import InputError

FORMAT_VERSION = 1
METADATA_KEY = "afinar.encoding"


def split(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Plain tensors, and the metadata that `join` needs if any were quantized."""
    plain: dict[str, Tensor] = {}
    described: dict[str, Json] = {}
    for name, tensor in tensors.items():
        if not (encoding := tensor.encoding):
            plain[name] = tensor
            continue
        parts = {f"{name}:{key}": part for key, part in encoding.parts.items()}
        if taken := parts.keys() & tensors.keys():
            raise InputError(f"Tensor {min(taken)} has the name that a part of {name} needs.")
        plain |= parts
        described[name] = {
            "scheme": encoding.scheme,
            "shape": tensor.shape,
            "dtype": tensor.dtype.name,
            "parts": list(encoding.parts),
            "transposed": encoding.transposed,
            **({"regrouped": encoding.regrouped} if encoding.regrouped else {}),
        }
    document = {"format_version": FORMAT_VERSION, "tensors": described}
    return plain, {METADATA_KEY: json.dumps(document, separators=(",", ":"))} if described else {}


def join(
    stored: Mapping[str, Tensor], metadata: Mapping[str, str], path: Path
) -> dict[str, Tensor]:
    """One tensor in place of each set of parts."""
    tensors = dict(stored)
    if METADATA_KEY not in metadata:
        return tensors
    document = parse_json(metadata[METADATA_KEY].encode(), f"The encoding of {path}")
    if (version := document.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"{path} has version {version} of afinar's quantized format, and this release reads "
            f"version {FORMAT_VERSION}. Upgrade afinar."
        )
    if not isinstance(described := document.get("tensors"), dict):
        raise InputError(f"{path} is corrupt: its encoding lists no tensors.")
    for name, entry in described.items():
        tensors[name] = _take(tensors, name, entry, f"Tensor {name} in {path}")
    return tensors


def _take(tensors: dict[str, Tensor], name: str, entry: Any, label: str) -> Tensor:
    match entry:
        case {
            "scheme": str(scheme),
            "shape": list(shape),
            "dtype": str(dtype),
            "parts": list(keys),
            "transposed": bool(across),
        } if (
            all(type(length) is int and length > 0 for length in shape)
            and dtype in FLOATS
            and (len(shape) > 1 or not across)
        ):
            limits.check_shape(shape, label)
            if (codec := schemes.named(scheme)) is None:
                raise InputError(f"{label} is stored as {scheme}, which afinar cannot decode.")
            present = [str(key) for key in keys if f"{name}:{key}" in tensors]
            parts = {key: tensors.pop(f"{name}:{key}") for key in dict.fromkeys(present)}
            encoded_shape = (*shape[:-2], *shape[-2:][:: -1 if across else 1])
            tensor = schemes.decode(parts, encoded_shape, FLOATS[dtype], codec, label)
            match entry.get("regrouped"):
                case None:
                    return transposed(tensor) if across else tensor
                case [int(a), int(b)] if min(a, b) > 0 and not (across or tensor.width % (a * b)):
                    return regrouped(tensor, (b, a))
    raise InputError(f"{label} is corrupt: its encoding lacks a valid scheme, shape or dtype.")
