"""llama-imatrix's files, which hold the mean squared input to each column of each weight."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from afinar import limits
from afinar.architectures.tensors import EMBEDDING, HEAD, placements
from afinar.checkpoint import Array, Checkpoint, Json, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.codecs.ggml import BlockType
from afinar.errors import InputError, refuse_any
from afinar.formats.gguf import container
from afinar.quantization.planning import Plan
from afinar.storage.disk import InputFile

_SUMS, _COUNTS = ".in_sum2", ".counts"
_NEVER_MEASURED = (EMBEDDING, HEAD)
_REMEDY = "Make it from this model with llama-imatrix."


@dataclass(frozen=True)
class Header:
    """What an importance matrix is measured on."""

    dataset: str
    windows: int
    window_length: int
    tokens: int
    linears: frozenset[str]
    """The names of the weights whose inputs are measured."""


def contents(
    header: Header, model: Checkpoint, importance: Callable[[], Mapping[str, Array]]
) -> tuple[Json, dict[str, Tensor]]:
    """The metadata and the lazy tensors of a file in GGUF. `importance` is by tensor name."""
    counts = np.full((1, 1), header.tokens, np.float32)

    def sums(name: str, _: slice) -> Array:
        return np.asarray(counts * importance()[name])

    tensors = {}
    for name, place in placements(model).items():
        if name in header.linears:
            shape = 1, model[name].shape[-2 if place.transposed else -1]
            tensors[place.gguf_name + _SUMS] = Tensor(shape, FLOAT32, partial(sums, name), name)
            tensors[place.gguf_name + _COUNTS] = Tensor.of(counts, name)
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": [header.dataset],
        "imatrix.chunk_count": np.uint32(header.windows),
        "imatrix.chunk_size": np.uint32(header.window_length),
    }
    return metadata, tensors


def read(path: Path) -> dict[str, Array]:
    """Each weight's importance, by its GGUF name."""
    file = InputFile(path)
    is_gguf = file.read(0, 4) == container.MAGIC
    with np.errstate(all="ignore"):  # whatever is not finite is refused next
        found = _read_gguf(path) if is_gguf else _read_legacy(file)
    refuse_any(
        [name for name, means in found.items() if not (np.isfinite(means) & (means >= 0)).all()],
        f"{path} has negative, NaN or infinite importance for",
        _REMEDY,
    )
    return found


def _read_gguf(path: Path) -> dict[str, Array]:
    metadata, tensors = container.read(path)
    if str(metadata.get("general.type")) != "imatrix":
        raise InputError(f"{path} is a GGUF file, but not an importance matrix. {_REMEDY}")
    found = {}
    for name in (name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)):
        sums, counts = tensors[name + _SUMS], tensors.get(name + _COUNTS)
        if counts is None or counts.size != sums.height:
            raise InputError(f"{path} is corrupt: the sums of {name} have no counts to match.")
        seen = counts.read(slice(0, counts.height)).reshape(-1, 1)
        means = sums.read(slice(0, sums.height)) / np.maximum(seen, 1)
        found[name] = np.where(seen > 0, means, 1).astype(np.float32).ravel()
    return found


def _read_legacy(file: InputFile) -> dict[str, Array]:
    position = 0

    def take(count: int) -> bytes:
        nonlocal position
        if not 0 < count <= file.size - position:
            raise InputError(f"{file.path} is not an importance matrix, or is truncated. {_REMEDY}")
        position += count
        return file.read(position - count, count)

    def number() -> int:
        return int(struct.unpack("<i", take(4))[0])

    found = {}
    for entry in range(number()):
        limits.TENSORS.check(entry + 1, file.path)
        name, calls = take(number()).decode(errors="replace"), number()
        found[name] = np.frombuffer(take(4 * number()), "<f4") / np.float32(max(calls, 1))
    return found


def match(
    found: Mapping[str, Array], model: Checkpoint, plan: Plan, path: Path
) -> dict[str, Array]:
    """The importance of each tensor whose type can use it."""
    searched = {
        name: choice.gguf_name or name
        for name, choice in plan.choices.items()
        if isinstance(choice.scheme, BlockType) and choice.scheme.name != "q8_0"
    }
    if not searched:
        raise InputError(f"{path} would change nothing: only ggml's types below 8 bits use it.")
    importance = {name: found[key] for name, key in searched.items() if key in found}
    if not importance:
        raise InputError(f"{path} has no entry for any tensor of {model.name}. {_REMEDY}")
    widths = {
        name: model[name].shape[-2 if plan.choices[name].transposed else -1] for name in searched
    }
    refuse_any(
        [
            f"{searched[name]} has {means.size} columns there, and {widths[name]} here"
            for name, means in importance.items()
            if means.size != widths[name]
        ],
        f"{path} was made for another model",
        _REMEDY,
    )
    refuse_any(
        [key for key in searched.values() if key not in found and key not in _NEVER_MEASURED],
        f"{path} has no entry for",
        f"{_REMEDY} Or give those a type that needs none: --tensor-type PATTERN=q8_0.",
    )
    return importance
