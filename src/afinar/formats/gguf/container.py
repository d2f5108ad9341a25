"""The GGUF container, versions 2 and 3: typed metadata, a tensor list, then aligned data."""

import itertools
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from afinar import limits
from afinar.architectures.metadata import Metadata
from afinar.checkpoint import Array, DType, Encoding, Tensor
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8
from afinar.codecs import ggml
from afinar.errors import InputError, refuse_any
from afinar.formats.gguf.header import HeaderReader, string_bytes, value_bytes
from afinar.storage import safe_paths
from afinar.storage.disk import FilePlan, InputFile

MAGIC = b"GGUF"

_ALIGNMENT = 32
_MOST_AXES = 4
_MOST_PARTS = 2**16 - 1
_SMALLEST_ENTRY = 13  # a key's length, a type and one byte
_PART_NAME = re.compile(r"(.*)-\d{5}(-of-\d{5}\.gguf)")

_FLOAT_CODES = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 30}
_DTYPES: dict[int, DType] = {
    **{code: dtype for dtype, code in _FLOAT_CODES.items()},
    **{24 + step: np.dtype(f"int{8 << step}") for step in range(4)},
    28: FLOAT64,
}
_BLOCK_FORMATS = {kind.code: kind for kind in ggml.READABLE.values()}


@dataclass(frozen=True)
class _Entry:
    name: str
    shape: tuple[int, ...]
    code: int
    offset: int


def read(path: Path) -> tuple[Metadata, dict[str, Tensor]]:
    """A file's metadata and tensors as stored, whatever its architecture and block types.

    The first part of a split file brings the other parts' tensors with it.
    """
    metadata, tensors = _read_part(path)
    for part in parts(path, metadata)[1:]:
        tensors |= _read_part(part)[1]
    return metadata, tensors


def parts(path: Path, metadata: Metadata) -> list[Path]:
    """The files that hold the tensors of the one with this metadata."""
    count, number = metadata.get("split.count"), metadata.get("split.no")
    if not isinstance(count, np.uint16) or count < 2 or not isinstance(number, np.uint16):
        return [path]
    name = _PART_NAME.fullmatch(path.name)
    if number or not name:
        raise InputError(
            f"{path} is part {int(number) + 1} of {count}. Give the first part, named "
            f"NAME-00001-of-{count:05}.gguf, with the others beside it."
        )
    paths = [path.with_name(f"{name[1]}-{n + 1:05}{name[2]}") for n in range(count)]
    missing = [part.name for part in paths if not safe_paths.is_file(part)]
    refuse_any(missing, f"Parts of {path} are missing")
    for part in paths[1:]:
        safe_paths.check_inside(part, *safe_paths.folders_of(path))
    return paths


def without_part(path: Path) -> Path:
    """The name that a split file would have as one."""
    name = _PART_NAME.fullmatch(path.name)
    return path.with_name(f"{name[1]}.gguf") if name else path


def _read_part(path: Path) -> tuple[Metadata, dict[str, Tensor]]:
    header = HeaderReader(InputFile(path))
    if header.take(len(MAGIC)) != MAGIC:
        raise InputError(f"{path} is not a GGUF file.")
    if (version := header.integer(4)) not in (2, 3):
        raise InputError(f"{path} is GGUF version {version}; afinar reads little-endian 2 and 3.")
    tensor_count, value_count = header.integer(8), header.integer(8)
    header.expect(_SMALLEST_ENTRY * (tensor_count + value_count))
    limits.TENSORS.check(tensor_count, path)
    limits.VALUES.check(value_count, path)
    metadata = {}
    for _ in range(value_count):
        if (key := header.string()) in metadata:
            header.corrupt(f"it has two keys named {key!r:.80}")
        metadata[key] = header.value()
    entries: dict[str, _Entry] = {}
    for _ in range(tensor_count):
        if (entry := _entry(header)).name in entries:
            header.corrupt(f"it has two tensors named {entry.name!r:.80}")
        entries[entry.name] = entry
    alignment = metadata.get("general.alignment", np.uint32(_ALIGNMENT))
    if not isinstance(alignment, np.uint32) or int(alignment).bit_count() != 1:
        header.corrupt(f"its alignment is {alignment}")
    return metadata, _tensors(header, list(entries.values()), int(alignment))


def _entry(header: HeaderReader) -> _Entry:
    name, rank = header.string(), header.integer(4)
    if rank > _MOST_AXES:
        header.corrupt(f"tensor {name!r:.80} has {rank} axes")
    shape = tuple(header.integer(8) for _ in range(rank))[::-1]
    return _Entry(name, shape, header.integer(4), header.integer(8))


def _tensors(header: HeaderReader, entries: list[_Entry], alignment: int) -> dict[str, Tensor]:
    start = _aligned(header.position, alignment)
    offsets = sorted({entry.offset for entry in entries})
    ends = dict(itertools.pairwise([*offsets, header.file.size - start]))
    tensors, spans = {}, []
    for entry in entries:
        if entry.offset % alignment:
            header.corrupt(f"tensor {entry.name} is not aligned")
        extent = max(0, ends[entry.offset] - entry.offset)
        tensors[entry.name] = tensor = _tensor(header, entry, start + entry.offset, extent)
        spans.append((entry.offset, entry.offset + tensor.nbytes, entry.name))
    for (_, end, first), (begin, _, second) in itertools.pairwise(sorted(spans)):
        if begin < end:
            header.corrupt(f"tensors {first} and {second} overlap")
    limits.check_tensors(tensors.values(), header.file.size, header.file.path)
    return tensors


def _tensor(header: HeaderReader, entry: _Entry, offset: int, extent: int) -> Tensor:
    file, name, shape = header.file, entry.name, entry.shape
    if entry.code in _DTYPES:
        return file.tensor(name, offset, shape, _DTYPES[entry.code])
    kind = _BLOCK_FORMATS.get(entry.code)
    if kind is None:  # a type newer than this code: its bytes reach to the next tensor
        return _undecoded(file.tensor(name, offset, (extent,), UINT8), shape, f"type {entry.code}")
    if not shape or shape[-1] % kind.length:
        header.corrupt(f"tensor {name} is not a whole number of {kind.name} blocks wide")
    row_bytes = shape[-1] // kind.length * kind.nbytes
    return ggml.decode(file.tensor(name, offset, (*shape[:-1], row_bytes), UINT8), kind)


def _undecoded(blocks: Tensor, shape: tuple[int, ...], scheme: str) -> Tensor:
    def refuse(rows: slice) -> Array:
        raise InputError(
            f"{blocks.label} is stored as {scheme}, which afinar cannot decode. It decodes f32, "
            f"f16, bf16, {', '.join(ggml.READABLE)}."
        )

    return Tensor(shape, FLOAT32, refuse, blocks.label, Encoding(scheme, {ggml.BLOCKS: blocks}))


def plan(metadata: Metadata, tensors: Mapping[str, Tensor]) -> FilePlan:
    pieces = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        pieces += [string_bytes(key), value_bytes(value)]
    placed, end = [], 0
    for name, tensor in tensors.items():
        code, stored = _stored(tensor)
        shape = tensor.shape[::-1]
        pieces += [string_bytes(name), struct.pack(f"<I{len(shape)}Q", len(shape), *shape)]
        pieces.append(struct.pack("<IQ", code, end))
        placed.append((end, stored))
        end = _aligned(end + stored.nbytes, _ALIGNMENT)
    header = b"".join(pieces)
    start = _aligned(len(header), _ALIGNMENT)
    return FilePlan(start + end, [(0, header), *((start + at, stored) for at, stored in placed)])


def plan_parts(
    metadata: Metadata, tensors: Mapping[str, Tensor], path: Path, limit: int
) -> dict[Path, FilePlan]:
    """The file at `path` or, if that would be over `limit` bytes, its parts beside that place.

    Only the first part has the metadata. No tensor is cut, so a large one's part is over the limit.
    """
    whole = plan(metadata, tensors)
    if whole.size <= limit:
        return {path: whole}

    def keys(number: int, count: int) -> Metadata:
        return ({} if number else dict(metadata)) | {
            "split.no": np.uint16(number),
            "split.count": np.uint16(count),
            "split.tensors.count": np.int32(len(tensors)),
        }

    shares: list[dict[str, Tensor]] = [{}]
    room, room_in_others = (limit - plan(keys(number, 0), {}).size for number in (0, 1))
    for name, tensor in tensors.items():
        size = plan({}, {name: tensor}).size  # with its entry and its padding
        if size > room:
            shares.append({})
            room = room_in_others
        shares[-1][name], room = tensor, room - size
    if (count := len(shares)) > _MOST_PARTS:
        raise InputError(f"{path} would have {count:,} parts. Raise --max-shard-size.")
    return {
        path.with_name(f"{path.stem}-{n + 1:05}-of-{count:05}.gguf"): plan(keys(n, count), share)
        for n, share in enumerate(shares)
    }


def _stored(tensor: Tensor) -> tuple[int, Tensor]:
    """The tensor's ggml type, and the tensor that holds its bytes."""
    encoding = tensor.encoding
    if encoding is None and tensor.dtype in _FLOAT_CODES:
        return _FLOAT_CODES[tensor.dtype], tensor
    if encoding is None or encoding.scheme not in ggml.READABLE:
        raise InputError(
            f"{tensor.label} is {tensor.stored_as}, which llama.cpp cannot load. "
            "Quantize the model to a GGUF type, or give a dtype such as bfloat16."
        )
    if encoding.regrouped:
        raise InputError(f"{tensor.label} is quantized in another order than llama.cpp needs.")
    if encoding.transposed:
        raise InputError(f"{tensor.label} is quantized by columns, and llama.cpp needs rows.")
    return ggml.READABLE[encoding.scheme].code, encoding.parts[ggml.BLOCKS]


def _aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment
