"""llama-imatrix's files, which hold the mean squared input to each column of each weight.

A stack of experts has a row of those for each, with a count of the tokens that chose it.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from afinar import limits
from afinar.architectures.family import Storage
from afinar.architectures.tensors import EMBEDDING, HEAD, placements, with_same_input
from afinar.checkpoint import Array, Checkpoint, Json, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.views import regrouped
from afinar.codecs.ggml import BlockType
from afinar.errors import InputError, refuse_any
from afinar.formats.gguf import container
from afinar.quantization.planning import Plan, by_stored_tensor
from afinar.storage.disk import InputFile

_SUMS, _COUNTS = ".in_sum2", ".counts"
_NEVER_MEASURED = (EMBEDDING, f"per_layer_{EMBEDDING}", HEAD)
_REMEDY = "Make it from this model with llama-imatrix."


@dataclass(frozen=True)
class Header:
    """What an importance matrix is measured on."""

    dataset: str
    windows: int
    window_length: int
    linears: frozenset[str]
    """The names of the weights whose inputs are measured."""


Measured = Callable[[str], tuple[Array, Array]]
"""From a tensor's name to the mean squares of each of its matrices in turn, and their tokens."""


def contents(
    header: Header, model: Checkpoint, measured: Measured
) -> tuple[Json, dict[str, Tensor]]:
    """The metadata and the lazy tensors of a file in GGUF."""

    def counts(names: Sequence[str], rows: slice) -> Array:
        return np.concatenate([measured(name)[1] for name in names]).astype(FLOAT32)[rows, None]

    def sums(names: Sequence[str], width: int, rows: slice) -> Array:
        means = np.concatenate([measured(name)[0] for name in names]).reshape(-1, width)
        return np.asarray(means[rows] * counts(names, rows))

    places, members, tensors = placements(model), defaultdict(list), {}
    for name, place in places.items():
        if name in header.linears and place.storage is Storage.ANY:
            members[place.gguf_name].append(name)
    for key, names in members.items():
        place = places[names[0]]
        count, width = _extent(model, names, place.transposed)
        own = Tensor((count, width), FLOAT32, partial(sums, names, width), key)
        for each in place.gguf_names:
            tensors[each + _SUMS] = regrouped(own, place.regrouped or (1, 1))
            tensors[each + _COUNTS] = Tensor((count, 1), FLOAT32, partial(counts, names), key)
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": [header.dataset],
        "imatrix.chunk_count": np.uint32(header.windows),
        "imatrix.chunk_size": np.uint32(header.window_length),
    }
    return metadata, tensors


def _extent(model: Checkpoint, names: Sequence[str], transposed: bool) -> tuple[int, int]:
    """How many matrices make up a tensor of a file, and how many inputs each has."""
    shape = model[names[0]].shape
    return shape[0] if len(shape) == 3 else len(names), shape[-2 if transposed else -1]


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
    """The importance of each tensor whose type can use it. A stack has a row for each expert."""
    searched = {
        name: choice
        for name, choice in plan.choices.items()
        if isinstance(choice.scheme, BlockType) and choice.scheme.name != "q8_0"
    }
    if not searched:
        raise InputError(f"{path} would change nothing: only ggml's types below 8 bits use it.")
    importance, misfits, missing = dict[str, Array](), [], []
    for key, names in by_stored_tensor(searched).items():
        choice = searched[names[0]]
        keys = with_same_input(key) if choice.gguf_name else [key]
        if (means := next((found[each] for each in keys if each in found), None)) is None:
            missing += [] if key in _NEVER_MEASURED else [key]
            continue
        count, width = _extent(model, names, choice.transposed)
        if means.size != count * width:
            here = f"{width} for each of {count} experts" if count > 1 else width
            misfits.append(f"{key} has {means.size} columns there, and {here} here")
        elif len(model[names[0]].shape) == 3:
            importance[names[0]] = means.reshape(count, width)
        else:
            importance |= zip(names, means.reshape(count, width), strict=True)
    if not (importance or misfits):
        raise InputError(f"{path} has no entry for any tensor of {model.name}. {_REMEDY}")
    refuse_any(misfits, f"{path} was made for another model", _REMEDY)
    refuse_any(
        missing,
        f"{path} has no entry for",
        f"{_REMEDY} Or give those a type that needs none: --tensor-type PATTERN=q8_0.",
    )
    return importance
