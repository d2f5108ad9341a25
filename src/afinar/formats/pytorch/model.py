"""What torch.save writes, as a zip archive or in the legacy stream, without torch."""

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from afinar import limits
from afinar.checkpoint import Array, Checkpoint, DType, Json, Tensor
from afinar.checkpoint.side_files import PROVENANCE
from afinar.checkpoint.views import whole
from afinar.errors import InputError
from afinar.formats import archive, provenance
from afinar.formats.archive import Archive
from afinar.formats.pytorch import state_dicts, unpickling
from afinar.formats.pytorch.unpickling import Storage, Unpickler, View, as_key, row_major_strides
from afinar.storage.disk import FilePlan, InputFile, Window, check_storable

MEMBER = r"[^/]+/data\.pkl"

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_Storages = Callable[[str, str, int, tuple[int, ...], DType], Tensor]
"""Opens a row-major tensor from its name, storage key, offset in bytes, shape and dtype."""


def recognises(start: bytes) -> bool:
    """The legacy format. The archive is known by its member."""
    return start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32]


def read(path: Path, key: str | None = None) -> Checkpoint:
    is_legacy = recognises(InputFile(path).read(0, 32))
    root, storages, history = _open_legacy(path) if is_legacy else _open_archive(path)
    found = state_dicts.find(root, key, path)
    limits.TENSORS.check(len(found.views), path)
    tensors: dict[str, Tensor] = {}
    owners: dict[View, str] = {}
    ties = {}
    for name, view in found.views.items():
        tensor = _tensor(name, view, storages, path)
        if tensor.size and owners.setdefault(view, name) != name:
            ties[name] = owners[view]
        else:
            tensors[name] = tensor
    used = f"the tensors under '{found.key}'" if found.key else "its tensors"
    rest = f", and not {', '.join(found.others[:8])}" if found.others else ""
    return Checkpoint(
        tensors,
        provenance=history | ({} if key is None else {"key": key}),
        sources=frozenset({path}),
        warnings=(f"{path}: read {used}{rest}.",) if found.key or rest else (),
        ties=ties,
        left_out=found.others,
    )


def _open_archive(path: Path) -> tuple[Any, _Storages, Json]:
    source = Archive(path)
    pickled = next(name for name in source.entries if re.fullmatch(MEMBER, name))
    folder = pickled.removesuffix("data.pkl")
    byte_order, record = (
        source.read_small(folder + name) if folder + name in source.entries else None
        for name in ("byteorder", PROVENANCE)
    )
    if byte_order not in (None, b"little"):
        raise InputError(f"{path} is big-endian. Load it in PyTorch and save it again.")

    def storages(name: str, key: str, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return source.tensor(name, f"{folder}data/{key}", offset, shape, dtype)

    root, _ = _unpickle(io.BytesIO(source.read_small(pickled)), path)
    return root, storages, provenance.recalled(record)


class _Header(io.BufferedReader):
    """The start of a file, where a damaged length must not be taken at its word."""

    def read(self, size: int | None = -1, /) -> bytes:
        limits.HEADER.check(self.tell() + (size or 0), "its pickle")
        return super().read(size)

    def readline(self, size: int | None = -1, /) -> bytes:
        return super().readline(max(0, limits.HEADER.most - self.tell()))


def _open_legacy(path: Path) -> tuple[Any, _Storages, Json]:
    """Five pickles (magic, version, system, contents, storage keys), then the storages, each
    behind its count of elements."""
    file = InputFile(path)
    with _Header(Window(file)) as stream:
        *_, (root, declared), (keys, _) = (_unpickle(stream, path) for _ in range(5))
        position = stream.tell()
    file.check_unchanged()
    if not isinstance(keys, list) or sorted(map(as_key, keys)) != sorted(declared):
        raise InputError(f"{path} is corrupt: its list of storages does not fit its tensors.")
    spans = {}
    for key in map(as_key, keys):
        start = position + 8
        count = int.from_bytes(file.read(position, 8), "little")
        position = start + count * declared[key].dtype.itemsize
        spans[key] = start, position
    if position > file.size:
        raise InputError(f"{path} is truncated. Download or copy it again.")

    def storages(name: str, key: str, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
        start, end = spans[key]
        tensor = file.tensor(name, start + offset, shape, dtype)
        if start + offset + tensor.nbytes > end:
            raise InputError(f"{tensor.label} is corrupt: it reaches beyond its storage.")
        return tensor

    return root, storages, {}


def _unpickle(stream: IO[bytes], path: Path) -> tuple[Any, dict[str, Storage]]:
    unpickler = Unpickler(stream)
    try:
        return unpickler.load(), unpickler.storages
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # a damaged pickle can fail with any of them
        raise InputError(f"{path} is truncated, corrupt or unsupported: {error}.") from None


def _tensor(name: str, view: View, storages: _Storages, path: Path) -> Tensor:
    storage, offset, shape, strides, dtype = view
    label = f"Tensor {name} in {path}"
    offset *= dtype.itemsize
    axes = list(zip(shape, strides, row_major_strides(shape), strict=True))
    if 0 in shape or all(stride == dense for length, stride, dense in axes if length > 1):
        return storages(name, storage.key, 0 if 0 in shape else offset, shape, dtype)
    extent = 1 + sum((length - 1) * stride for length, stride, _ in axes)
    flat = storages(name, storage.key, offset, (extent,), dtype)

    def gather() -> Array:
        steps = [stride * dtype.itemsize if length > 1 else 0 for length, stride, _ in axes]
        return np.ndarray(shape, dtype, flat.read(slice(0, 1)), strides=steps)

    return whole(shape, dtype, gather, label)


def plan(model: Checkpoint) -> FilePlan:
    """A state dict that `torch.load(weights_only=True)` accepts. Tied names share a storage."""
    check_storable(model, unpickling.DTYPES, "A PyTorch file")
    stored = {name: (str(number), model[name]) for number, name in enumerate(model)}
    tied = {alias: stored[name] for alias, name in model.aliases.items()}
    contents: dict[str, bytes | Tensor] = {
        "data.pkl": unpickling.dump(stored | tied),
        "byteorder": b"little",
        **{f"data/{key}": tensor for key, tensor in stored.values()},
        "version": b"3\n",
        PROVENANCE: provenance.record_text(model).encode(),
    }
    return archive.plan({f"archive/{name}": FilePlan.of(data) for name, data in contents.items()})
