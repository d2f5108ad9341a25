"""The GGUF container, versions 2 and 3: typed metadata, a tensor list, then aligned data.

Written by hand because the gguf package takes seconds to open a file with a real vocabulary.
"""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from afinar.architectures.metadata import Metadata
from afinar.checkpoint import DType, Tensor
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8
from afinar.codecs import ggml
from afinar.errors import InputError
from afinar.formats.disk import FilePlan, InputFile

MAGIC = b"GGUF"

_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_NUMBERS: dict[int, DType] = {
    code: np.dtype(name)
    for code, name in zip(
        (0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12),
        ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", "u8", "i8", "f8"),
        strict=True,
    )
}
_NUMBER_CODES = {dtype: code for code, dtype in _NUMBERS.items()}
_FLOAT_TENSORS = {0: FLOAT32, 1: FLOAT16, 30: BFLOAT16}
_FLOAT_TENSOR_CODES = {dtype: code for code, dtype in _FLOAT_TENSORS.items()}
_LENGTH = struct.Struct("<Q")


class _Header:
    """Reads the header front to back, loading more of the file as it goes."""

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.data = b""
        self.position = 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            if self.position > self.file.size:
                raise InputError(f"{self.file.path} is truncated or corrupt inside its header.")
            self.data += self.file.read(len(self.data), max(self.position, 1 << 20))
        return self.data[start : self.position]

    def integer(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self, code: int) -> Any:
        if code == _STRING:
            return self.string()
        if code != _ARRAY:
            return self.numbers(code, 1)[0]
        code, count = self.integer(4), self.integer(8)
        if code == _STRING:
            return [self.string() for _ in range(count)]
        return self.numbers(code, count)

    def numbers(self, code: int, count: int) -> Any:
        if code not in _NUMBERS:
            raise InputError(f"{self.file.path} is corrupt: its header has a value of type {code}.")
        return np.frombuffer(self.take(count * _NUMBERS[code].itemsize), _NUMBERS[code])


def read(path: Path) -> tuple[Metadata, dict[str, Tensor]]:
    file = InputFile(path)
    header = _Header(file)
    header.take(len(MAGIC))
    if (version := header.integer(4)) not in (2, 3):
        raise InputError(f"{path} is GGUF version {version}; afinar reads little-endian 2 and 3.")
    tensor_count, value_count = header.integer(8), header.integer(8)
    metadata = {header.string(): header.value(header.integer(4)) for _ in range(value_count)}
    entries = []
    for _ in range(tensor_count):
        name = header.string()
        shape = tuple(header.integer(8) for _ in range(header.integer(4)))[::-1]
        entries.append((name, shape, header.integer(4), header.integer(8)))
    alignment = metadata.get("general.alignment", np.uint32(_ALIGNMENT))
    if not isinstance(alignment, np.uint32) or not alignment:
        raise InputError(f"{path} is corrupt: its alignment is {alignment}.")
    start = _aligned(header.position, int(alignment))
    return metadata, {
        name: _tensor(file, name, shape, code, start + offset)
        for name, shape, code, offset in entries
    }


def _tensor(file: InputFile, name: str, shape: tuple[int, ...], code: int, offset: int) -> Tensor:
    if code in _FLOAT_TENSORS:
        return file.tensor(name, offset, shape, _FLOAT_TENSORS[code])
    kind = next((kind for kind in ggml.BLOCK_TYPES.values() if kind.code == code), None)
    if kind is None:
        raise InputError(
            f"Tensor {name} in {file.path} has ggml type {code}. afinar decodes f32, f16, bf16, "
            f"{', '.join(ggml.BLOCK_TYPES)}."
        )
    if not shape or shape[-1] % kind.length:
        raise InputError(f"{file.path} is corrupt: {name} is not a whole number of blocks wide.")
    packed = (*shape[:-1], shape[-1] // kind.length * kind.nbytes)
    return ggml.decode(file.tensor(name, offset, packed, UINT8), kind)


def plan(metadata: Metadata, tensors: Mapping[str, Tensor]) -> FilePlan:
    parts = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [_string(key), _value(value)]
    placed, end = [], 0
    for name, tensor in tensors.items():
        code, stored = _stored(tensor)
        rank = len(tensor.shape)
        parts += [_string(name), struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], code, end)]
        placed.append((end, stored))
        end = _aligned(end + stored.nbytes, _ALIGNMENT)
    header = b"".join(parts)
    start = _aligned(len(header), _ALIGNMENT)
    return FilePlan(start + end, [(0, header), *((start + at, stored) for at, stored in placed)])


def _stored(tensor: Tensor) -> tuple[int, Tensor]:
    """The tensor's ggml type, and the tensor that holds its bytes."""
    if tensor.encoding and tensor.encoding.transposed:
        raise InputError(f"{tensor.label} is quantized by columns, and llama.cpp needs rows.")
    if tensor.encoding and tensor.encoding.scheme in ggml.BLOCK_TYPES:
        return ggml.BLOCK_TYPES[tensor.encoding.scheme].code, tensor.encoding.parts[ggml.BLOCKS]
    if tensor.encoding or tensor.dtype not in _FLOAT_TENSOR_CODES:
        raise InputError(f"{tensor.label} is {tensor.stored_as}, which llama.cpp cannot load.")
    return _FLOAT_TENSOR_CODES[tensor.dtype], tensor


def _string(text: str) -> bytes:
    encoded = text.encode()
    return _LENGTH.pack(len(encoded)) + encoded


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))
    code, data = _NUMBER_CODES[value.dtype], bytes(value.tobytes())
    if value.shape:
        return struct.pack("<IIQ", _ARRAY, code, len(value)) + data
    return struct.pack("<I", code) + data


def _aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment
