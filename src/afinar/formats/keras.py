"""Keras models: Keras 2's .h5, and Keras 3's .weights.h5, alone or in a .keras archive.

h5py says where each dataset lies, and the bytes are then read and replaced in place, on all
threads. Names are the datasets' paths, and layouts are Keras's own.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from afinar import limits
from afinar.checkpoint import Array, Checkpoint, DType, Tensor
from afinar.checkpoint.dtypes import BFLOAT16
from afinar.checkpoint.mapping import Container
from afinar.checkpoint.side_files import PROVENANCE
from afinar.checkpoint.views import whole
from afinar.errors import AfinarError, InputError, install_hint
from afinar.formats import archive, containers, provenance
from afinar.formats.archive import Archive
from afinar.storage.disk import FilePlan, InputFile, Piece, Window

FRAMEWORK = "Keras"
MEMBER = r"model\.weights\.h5"

_MAGIC = b"\x89HDF\r\n\x1a\n"
_WEIGHTS = "model.weights.h5"
OPTIMIZER = "the optimizer's state"
_TRAINING_STATE = {"optimizer": OPTIMIZER, "optimizer_weights": OPTIMIZER, "metrics": "metrics"}
# HDF5 ignores bytes after its own end, so provenance goes there, followed by its length and a tag.
_TRAILER, _TRAILER_TAG = struct.Struct("<Q8s"), b"afinar.1"


@dataclass(frozen=True)
class _Stored:
    """The HDF5 data of a model: a file, or an entry of an archive."""

    file: InputFile
    start: int | None
    """None if the archive compressed it."""
    size: int
    zipped: Archive | None
    record: bytes | None


@dataclass(frozen=True)
class _Survey:
    tensors: dict[str, Tensor]
    offsets: dict[str, int]
    """Within the HDF5 data, of the tensors that lie there plainly and in one piece."""
    holds: tuple[str, ...]
    is_keras_3: bool


def recognises(start: bytes) -> bool:
    return start.startswith(_MAGIC)


def read(path: Path) -> Checkpoint:
    stored = _locate(path)
    survey = _survey(stored)
    return Checkpoint(
        survey.tensors,
        provenance=provenance.recalled(stored.record),
        sources=frozenset({path}),
        container=Container(FRAMEWORK, path, survey.holds),
    )


def _locate(path: Path) -> _Stored:
    file = InputFile(path)
    if not recognises(file.read(0, len(_MAGIC))):
        zipped = Archive(path)
        has_record = PROVENANCE in zipped.entries
        record = zipped.read_small(PROVENANCE) if has_record else None
        size = zipped.entries[_WEIGHTS].file_size
        return _Stored(file, zipped.start(_WEIGHTS), size, zipped, record)
    end = max(file.size - _TRAILER.size, 0)
    length, tag = _TRAILER.unpack(file.read(end, _TRAILER.size).ljust(_TRAILER.size))
    if tag != _TRAILER_TAG or length > end:
        return _Stored(file, 0, file.size, None, None)
    limits.HEADER.check(length, path)
    return _Stored(file, 0, end - length, None, file.read(end - length, length))


@contextmanager
def _opened(stored: _Stored) -> Iterator[Any]:
    path = stored.file.path
    try:
        import h5py
    except ImportError:
        raise InputError(f"Reading {path} needs h5py. {install_hint('keras')}") from None
    stream: io.IOBase
    if stored.start is not None:
        # zipfile's own stream would read everything that a seek passes over.
        stream = Window(stored.file, stored.start, stored.size)
    else:
        assert stored.zipped
        stream = io.BytesIO(stored.zipped.read(_WEIGHTS, stored.size))
    try:
        with h5py.File(stream, "r") as root:
            yield root
    except AfinarError:
        raise
    except Exception as error:  # h5py has no one type for a damaged file
        raise InputError(f"{path} is truncated or corrupt: {error}.") from None


def _survey(stored: _Stored) -> _Survey:
    tensors, offsets = {}, {}
    with _opened(stored) as root:
        has_architecture = stored.zipped or "model_config" in root.attrs
        holds = ["the Keras architecture"] if has_architecture else []
        datasets: dict[str, Any] = {}
        if at := root.visititems_links(lambda at, link: at if hasattr(link, "filename") else None):
            raise _elsewhere(f"{at} in {stored.file.path}")
        root.visititems(
            lambda at, item: datasets.update({at: item} if hasattr(item, "shape") else {})
        )
        limits.TENSORS.check(len(datasets), stored.file.path)
        for at, dataset in datasets.items():
            if state := _TRAINING_STATE.get(at.partition("/")[0]):
                holds.append(state)
            elif dataset.dtype.kind in "OSU" or dataset.shape is None:
                holds.append(at)
            else:
                name = at.removeprefix("model_weights/")
                tensors[name], offset = _tensor(stored, name, dataset)
                if offset is not None:
                    offsets[name] = offset
        is_keras_3 = "vars" in root or "layers" in root
    return _Survey(tensors, offsets, tuple(dict.fromkeys(holds)), is_keras_3)


def _tensor(stored: _Stored, name: str, dataset: Any) -> tuple[Tensor, int | None]:
    label = f"Tensor {name} in {stored.file.path}"
    dtype, shape, at = _dtype(dataset, label), dataset.shape, dataset.name
    if dataset.external or dataset.is_virtual:
        raise _elsewhere(label)
    if dtype.kind in "iu" and dtype.itemsize == 1 and len(shape) > 1:
        raise InputError(f"{label} is quantized, and afinar does not decode Keras's schemes.")
    offset = dataset.id.get_offset() if dataset.dtype.isnative and dataset.size else None
    if offset is not None and stored.start is not None:
        return stored.file.tensor(name, stored.start + offset, shape, dtype), offset

    def load() -> Array:
        with _opened(stored) as root:
            values = np.asarray(root[at][()])
        return values.view(dtype) if dtype == BFLOAT16 else values

    return whole(shape, dtype, load, label), None


def _elsewhere(label: str) -> InputError:
    return InputError(f"{label} keeps its data in another file, which afinar does not follow.")


def _dtype(dataset: Any, label: str) -> DType:
    if dataset.dtype == "V2" and dataset.attrs.get("dtype") == "bfloat16":
        return BFLOAT16
    if dataset.dtype.kind not in "biufc":
        raise InputError(f"{label} has dtype {dataset.dtype}, which afinar cannot read.")
    return np.dtype(str(dataset.dtype.name))  # in native order, and without h5py's annotations


def plan_h5(model: Checkpoint, path: Path) -> dict[Path, FilePlan]:
    stored = _locate(containers.required(model, FRAMEWORK).path)
    survey = _survey(stored)
    if survey.is_keras_3 != path.name.endswith(".weights.h5"):
        ending = "ends in .weights.h5" if survey.is_keras_3 else "does not end in .weights.h5"
        raise InputError(
            f"Keras tells a file's layout by its name, so a copy of {stored.file.path} needs one "
            f"that {ending}."
        )
    record = provenance.record_text(model).encode()
    trailer = record + _TRAILER.pack(len(record), _TRAILER_TAG)
    return {path: FilePlan.of(*_replaced(model, stored, survey), trailer)}


def plan_archive(model: Checkpoint) -> FilePlan:
    stored = _locate(containers.required(model, FRAMEWORK).path)
    if not (zipped := stored.zipped):
        raise InputError(f"{stored.file.path} is no .keras archive, so its copy must be .h5 too.")
    others = {name: entry for name, entry in zipped.entries.items() if name != _WEIGHTS}
    contents = {name: FilePlan.of(zipped.read(name, e.file_size)) for name, e in others.items()}
    contents[_WEIGHTS] = FilePlan.of(*_replaced(model, stored, _survey(stored)))
    contents[PROVENANCE] = FilePlan.of(provenance.record_text(model).encode())
    return archive.plan(contents)


def _replaced(model: Checkpoint, stored: _Stored, survey: _Survey) -> list[Piece]:
    """The HDF5 data, with the model's tensors in place of its own."""
    containers.check_fit(model, survey.tensors)
    if stored.start is None or any(t.size and n not in survey.offsets for n, t in model.items()):
        raise InputError(
            f"{stored.file.path} is compressed or chunked, so its weights cannot be replaced in a "
            "copy. Load it in Keras and save it again."
        )
    pieces: list[Piece] = []
    copied = stored.start
    for name in sorted(survey.offsets, key=survey.offsets.__getitem__):
        start = stored.start + survey.offsets[name]
        if start < copied:
            raise InputError(f"{stored.file.path} is corrupt: {name} overlaps another tensor.")
        pieces += [stored.file.span(copied, start), model[name]]
        copied = start + model[name].nbytes
    return [*pieces, stored.file.span(copied, stored.start + stored.size)]
