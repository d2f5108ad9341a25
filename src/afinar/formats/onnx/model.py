"""ONNX models: weights are read where they lie, and written into a copy of an input's graph."""

import math
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

from afinar.checkpoint import Array, Checkpoint, DType, Tensor
from afinar.checkpoint.dtypes import BFLOAT16
from afinar.checkpoint.mapping import Container
from afinar.checkpoint.views import transposed, whole
from afinar.errors import InputError
from afinar.formats import containers, provenance
from afinar.formats.onnx import graph as onnx_graph
from afinar.formats.onnx.graph import MODEL_GRAPH, MODEL_METADATA, TENSOR_TYPE, Slot
from afinar.storage import protobuf, safe_paths
from afinar.storage.disk import FilePlan, InputFile, Piece
from afinar.storage.protobuf import FileSource, Message
from afinar.wording import counted

FRAMEWORK = "ONNX"
LARGEST_MESSAGE = 2**31 - 1
"""Protocol Buffers' limit. A larger model keeps its tensors in a second file."""

_DTYPES: dict[int, DType] = {
    **dict(enumerate(map(np.dtype, ("f4", "u1", "i1", "u2", "i2", "i4", "i8")), 1)),
    **dict(enumerate(map(np.dtype, ("?", "f2", "f8", "u4", "u8", "c8", "c16")), 9)),
    16: BFLOAT16,
    17: np.dtype(ml_dtypes.float8_e4m3fn),
    19: np.dtype(ml_dtypes.float8_e5m2),
}
_STRINGS = 8
# The fields of a TensorProto that can hold its data.
_RAW, _FLOATS, _INTEGERS, _EXTERNAL, _LOCATION = 9, (4, 10), (5, 7, 11), 13, 14
_DATA_FIELDS = (_RAW, *_FLOATS, *_INTEGERS, _EXTERNAL, _LOCATION)
_SMALLEST_EXTERNAL = 1024  # shape inference needs the small ones inside the graph
_EXTERNAL_ALIGNMENT = 4096

_Opener = Callable[[str], InputFile]


def recognises(start: bytes) -> bool:
    """There is no magic number. A model starts with a small IR version, then another field."""
    return len(start) > 2 and start[0] == 8 and 0 < start[1] < 64 and start[2] in b'\x12\x1a"(2:B'


def read(path: Path) -> Checkpoint:
    root, contents, open_data = _open(path)
    tensors = {slot.name: _weight(slot, open_data) for slot in contents.slots if _is_read(slot)}
    warnings = []
    if nameless := contents.nameless:
        warnings.append(
            f"{path}: the graph does not tell the original name and layout of "
            f"{counted(len(nameless), 'tensor')}, such as {nameless[0]}. Stored names and values "
            "are kept."
        )
    locations = {_location(slot.message) for slot in contents.slots} - {""}
    return Checkpoint(
        tensors,
        provenance=provenance.recalled(root.pairs(MODEL_METADATA).get(provenance.METADATA_KEY)),
        sources=frozenset({path, *(open_data(location).path for location in locations)}),
        warnings=tuple(warnings),
        ties=contents.ties,
        container=Container(FRAMEWORK, path, ("the ONNX graph",)),
    )


def _open(path: Path) -> tuple[Message, onnx_graph.Contents, _Opener]:
    file = InputFile(path)
    root = Message(FileSource(file), 0, file.size)
    if not root.having(MODEL_GRAPH):
        raise InputError(f"{path} starts as an ONNX model does, and has no graph.")
    contents = onnx_graph.survey(root)
    if contents.unsupported:
        raise InputError(
            f"{path} is quantized or sparse ({', '.join(sorted(contents.unsupported))}), and "
            "afinar does not decode that in ONNX. Use the float model that it was made from."
        )
    return root, contents, cache(lambda location: _open_data(path, location))


def _open_data(model: Path, location: str) -> InputFile:
    path = model.parent / location
    if Path(location).anchor or ".." in Path(location).parts:
        raise InputError(f"{model} keeps data outside its own folder, at {location!r}.")
    if not safe_paths.is_file(path):
        raise InputError(f"{model} keeps its weights in {location}, which is missing.")
    safe_paths.check_inside(path, *safe_paths.folders_of(model))
    return InputFile(path)


def _is_read(slot: Slot) -> bool:
    return slot.is_weight and slot.message.integer(TENSOR_TYPE) != _STRINGS


def _location(tensor: Message) -> str:
    return tensor.pairs(_EXTERNAL).get("location", ".") if tensor.integer(_LOCATION) else ""


def _weight(slot: Slot, open_data: _Opener) -> Tensor:
    stored = _stored(slot, open_data)
    return transposed(stored) if slot.transposed else stored


def _stored(slot: Slot, open_data: _Opener) -> Tensor:
    message, shape, file = slot.message, slot.shape, slot.message.source.file
    label = f"Tensor {slot.name} in {file.path}"
    if (code := message.integer(TENSOR_TYPE)) not in _DTYPES:
        raise InputError(f"{label} has ONNX data type {code}, which afinar cannot read.")
    dtype = _DTYPES[code]
    nbytes = math.prod(shape) * dtype.itemsize
    misfit = InputError(f"{label} is corrupt: its data does not fit its shape, {list(shape)}.")

    if location := _location(message):
        place = message.pairs(_EXTERNAL)
        offset, length = place.get("offset", "0"), place.get("length", str(nbytes))
        if not re.fullmatch("[0-9]{1,19}", offset) or length != str(nbytes):
            raise misfit
        return open_data(location).tensor(slot.name, int(offset), shape, dtype)
    spans = [field for field in message.fields if field.number in (_RAW, *_FLOATS)]
    if spans and sum(field.end - field.start for field in spans) != nbytes:
        raise misfit
    if len(spans) == 1:
        return file.tensor(slot.name, spans[0].start, shape, dtype)

    def collect() -> Array:
        if spans:
            data = b"".join(message.source.read(field.start, field.end) for field in spans)
        else:  # integers, and the bits of narrow floats, one varint each
            numbers = [value % 2**64 for number in _INTEGERS for value in message.integers(number)]
            data = np.array(numbers, np.uint64).astype(f"u{min(dtype.itemsize, 8)}").tobytes()
        if len(data) != nbytes:
            raise misfit
        return np.frombuffer(data, dtype).reshape(shape)

    return whole(shape, dtype, collect, label)


def plan(model: Checkpoint, path: Path) -> dict[Path, FilePlan]:
    """One self-contained file if it fits; otherwise also `path`.data. Never the input's data."""
    container = containers.required(model, FRAMEWORK)
    root, contents, open_data = _open(container.path)
    slots = [slot for slot in contents.slots if _is_read(slot)]
    # Weights that were equal in the input, and so stored once, may have parted since.
    slots += [slot for slot in contents.copies if slot.name in model]
    containers.check_fit(model, {slot.name: _weight(slot, open_data) for slot in slots})
    placed = [(s, transposed(model[s.name]) if s.transposed else model[s.name]) for s in slots]
    placed += [
        (slot, _stored(slot, open_data))
        for slot in contents.slots
        if not _is_read(slot) and _location(slot.message)
    ]

    def copy(changes: dict[int, list[Piece]]) -> FilePlan:
        entries = zip(root.having(MODEL_METADATA), root.messages(MODEL_METADATA), strict=True)
        stale = [field for field, entry in entries if entry.text(1) == provenance.METADATA_KEY]
        record = protobuf.pair(
            MODEL_METADATA, provenance.METADATA_KEY, provenance.record_text(model)
        )
        return FilePlan.of(*root.rewritten(changes, without=stale), *record)

    changes = dict(_holding(slot, protobuf.delimited(_RAW, tensor)) for slot, tensor in placed)
    if (single := copy(changes)).size <= LARGEST_MESSAGE:
        return {path: single}
    data_path = path.with_name(f"{path.name}.data")
    data: list[tuple[int, Piece]] = []
    end = 0
    for slot, tensor in placed:
        if tensor.nbytes >= _SMALLEST_EXTERNAL:
            offset = end + -end % _EXTERNAL_ALIGNMENT
            changes.update([_holding(slot, _pointer(data_path, offset, tensor.nbytes))])
            data.append((offset, tensor))
            end = offset + tensor.nbytes
    return {path: copy(changes), data_path: FilePlan(end, data)}


def _holding(slot: Slot, data: list[Piece]) -> tuple[int, list[Piece]]:
    """The offset and the new contents of the message that gives the slot this data."""
    message = slot.message
    kept = (field for field in message.fields if field.number not in _DATA_FIELDS)
    tensor = [b"".join(message.source.read(field.begin, field.end) for field in kept), *data]
    if slot.identity:
        return slot.identity.start, onnx_graph.constant_node(slot.name, tensor)
    return message.start, tensor


def _pointer(path: Path, offset: int, nbytes: int) -> list[Piece]:
    place = {"location": path.name, "offset": str(offset), "length": str(nbytes)}
    pairs = [piece for item in place.items() for piece in protobuf.pair(_EXTERNAL, *item)]
    return [*pairs, protobuf.integer(_LOCATION, 1)]
