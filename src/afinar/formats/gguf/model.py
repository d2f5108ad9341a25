"""Language models in GGUF files. Inside afinar they keep transformers' names and layout."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from afinar.adapters.config import is_adapter
from afinar.architectures import (
    omissions,
    pooling,
    rotary,
    settings,
    tensors,
    tokenizer_export,
    tokenizer_import,
)
from afinar.architectures.families import family_in, family_of
from afinar.architectures.family import Family, Head
from afinar.architectures.metadata import Metadata, not_text, scalar
from afinar.architectures.vocabulary import PREFIX
from afinar.checkpoint import Array, Checkpoint, Json, SideFiles, Tensor
from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.mapping import Licence
from afinar.checkpoint.names import split_layer
from afinar.checkpoint.side_files import CONFIG, dump_json
from afinar.errors import InputError
from afinar.formats import provenance
from afinar.formats.gguf import adapter, container
from afinar.storage.disk import FilePlan

_RAW_BYTE = re.compile("[\udc80-\udcff]")
_LICENCE = ("general.license", "general.license.name", "general.license.link")
_ADD_EOS = "tokenizer.ggml.add_eos_token"
_FILE_TYPE, _NAME = "general.file_type", "general.name"
_FILE_TYPES = {
    "f32": 0, "float32": 0, "f16": 1, "float16": 1, "bf16": 32, "bfloat16": 32,
    "q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9,
    "q2_k": 10, "q3_k_s": 11, "q3_k": 12, "q3_k_m": 12, "q3_k_l": 13,
    "q4_k_s": 14, "q4_k": 15, "q4_k_m": 15, "q5_k_s": 16, "q5_k": 17, "q5_k_m": 17, "q6_k": 18,
    "iq2_xxs": 19, "iq2_xs": 20, "iq3_xxs": 23, "iq4_nl": 25, "iq3_s": 26, "iq3_m": 27,
    "iq2_s": 28, "iq2_m": 29, "iq4_xs": 30, "mxfp4": 38, "mxfp4_moe": 38,
}  # fmt: skip
"""llama.cpp's number for each preset, and for a file that is mostly of one type."""

_CREDITS = tuple(
    f"general.{key}"
    for key in (
        *("name", "basename", "finetune", "size_label", "version", "author", "organization"),
        *("license", "license.name", "license.link", "url"),
    )
)
"""What a file says of its origin, and passes on to files made from it alone."""


def recognises(start: bytes) -> bool:
    return start.startswith(container.MAGIC)


def read(path: Path) -> Checkpoint:
    metadata, stored = container.read(path)
    try:
        weights, files, left_out = _imported(metadata, stored, str(path))
        described = {key: scalar(metadata, key, str) for key in _CREDITS if key in metadata}
        described[_FILE_TYPE] = scalar(metadata, _FILE_TYPE, int)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Checkpoint(
        weights,
        files,
        provenance={"gguf": described} | provenance.recalled(metadata.get(provenance.METADATA_KEY)),
        sources=frozenset(container.parts(path, metadata)),
        left_out=left_out,
        licences=licences_in(metadata),
    )


def licences_in(metadata: Metadata) -> tuple[Licence, ...]:
    licence = Licence(*(scalar(metadata, key, str) for key in _LICENCE))
    return (licence,) if licence.id else ()


def _imported(
    metadata: Metadata, stored: Mapping[str, Tensor], where: str
) -> tuple[dict[str, Tensor], SideFiles, tuple[str, ...]]:
    if (kind := scalar(metadata, "general.type", str, "model")) != "model":
        raise InputError(f"it is a GGUF {kind}, not a model.")
    for key, value in metadata.items():
        if (
            key.startswith("tokenizer.")
            and isinstance(value, str)
            and _RAW_BYTE.search(key + value)
        ):
            raise not_text(key)
    family = family_in(metadata)
    prefix = f"{family.name}."
    ours = (prefix, PREFIX)
    own = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(ours)}
    found = settings.from_metadata(own, family, len(stored))
    found |= tensors.implied_settings(stored, found, family)
    # Layers that predict further tokens come last, and transformers has no use for them.
    drafting = range(found["num_hidden_layers"], scalar(own, "block_count", int))
    drafts = {name for name in stored if (split_layer(name) or ("", -1))[1] in drafting}
    learned = {
        name: t for name, t in stored.items() if not (name in drafts or name in rotary.TENSORS)
    }
    weights = tensors.from_gguf(learned, found, family)
    token_ids, files = tokenizer_import.from_metadata(metadata, found["vocab_size"], where)
    found |= rotary.from_gguf(own, stored, found, family) | token_ids
    found["dtype"] = Counter(t.dtype.name for t in _matrices(stored)).most_common(1)[0][0]
    if family.head is Head.ABSENT:
        files |= pooling.from_metadata(own, found)
    files = {CONFIG: dump_json(settings.to_config(found, family)), **files}
    return weights, SideFiles(files), ("the multi-token prediction head",) if drafts else ()


def plan(model: Checkpoint) -> FilePlan:
    metadata, stored, warnings = _contents(model)
    return replace(container.plan(metadata, stored), warnings=warnings)


def plan_parts(model: Checkpoint, path: Path, limit: int) -> dict[Path, FilePlan]:
    if is_adapter(model):
        raise InputError("llama.cpp loads an adapter only from one file. Drop --max-shard-size.")
    metadata, stored, warnings = _contents(model)
    files = container.plan_parts(metadata, stored, path, limit)
    return {part: replace(file, warnings=warnings) for part, file in files.items()}


def _contents(model: Checkpoint) -> tuple[Metadata, dict[str, Tensor], tuple[str, ...]]:
    family = family_of(model.config)
    found = settings.of_config(model.config, family)
    convert = adapter.converted if is_adapter(model) else _converted
    specific, stored, warnings = convert(model, found, family)
    metadata = {
        "general.architecture": family.name,
        _FILE_TYPE: np.uint32(_file_type(model.provenance, stored)),
        "general.quantization_version": np.uint32(2),
        provenance.METADATA_KEY: provenance.record_text(model),
        **specific,
    }
    return metadata, {name: _finite(tensor) for name, tensor in stored.items()}, tuple(warnings)


def _converted(
    model: Checkpoint, found: Json, family: Family
) -> tuple[Metadata, dict[str, Tensor], list[str]]:
    own, remarks = settings.to_metadata(found, family)
    weights = tensors.to_gguf(model, found, family)
    rope, divisors = rotary.to_gguf(found, family)  # last, once the tensors bear out a head's size
    own |= rope
    stored = divisors | weights
    size = stored[tensors.EMBEDDING].height
    credits = _credits(model.provenance)
    if len(model.licences) == 1:
        credits |= {key: text for key, text in zip(_LICENCE, *model.licences, strict=True) if text}
    vocabulary, warnings = tokenizer_export.to_metadata(model.files, size, credits[_NAME])
    if family.head is Head.ABSENT:
        pooled, unpooled = pooling.to_metadata(model.files)
        own, warnings = own | pooled, warnings + unpooled
    elif vocabulary.get(_ADD_EOS):
        vocabulary[_ADD_EOS] = np.bool_(False)
        warnings.append(
            "The tokenizer puts an end token after every text. The file's does not, since "
            "llama.cpp cannot generate from such a prompt."
        )
    warnings += remarks + omissions.warnings(model, found)
    metadata = {
        "general.type": "model",
        **credits,
        f"{family.name}.vocab_size": np.uint32(size),
        **{k if k.startswith(PREFIX) else f"{family.name}.{k}": v for k, v in own.items()},
        **vocabulary,
    }
    return metadata, stored, warnings


def _finite(tensor: Tensor) -> Tensor:
    """The same tensor, which stops at a NaN as one that is being quantized does.

    It runs no kernel, so a conversion that rounds nothing never waits for Numba to load.
    """

    def read(rows: slice) -> Array:
        tile = tensor.read(rows)
        if not (is_float(tile.dtype) and _all_finite(tile)):
            return tensor.values(rows)
        return tile.astype(tensor.dtype) if tile.itemsize < tensor.dtype.itemsize else tile

    return tensor if tensor.encoding else replace(tensor, read=read)


def _all_finite(tile: Array) -> bool:
    """Read as integers, the finite floats of each sign lie below that sign's infinity."""
    signed, unsigned = f"i{tile.itemsize}", f"u{tile.itemsize}"
    infinities = np.array([np.inf, -np.inf], tile.dtype)
    return bool(
        tile.view(signed).max() < infinities.view(signed)[0]
        and tile.view(unsigned).max() < infinities.view(unsigned)[1]
    )


def _credits(history: Json) -> dict[str, str]:
    """The model's name, and whatever else its one source declared."""
    if inputs := history.get("inputs"):
        first = _credits(inputs[0])
        return first if len(inputs) == 1 else {_NAME: f"{first[_NAME]} ({history['operation']})"}
    declared = history.get("gguf", {})
    name = history.get("model") or history.get("path") or "model"
    name = name.encode(errors="backslashreplace").decode()  # a path need not be UTF-8
    return {_NAME: name} | {key: declared[key] for key in _CREDITS if key in declared}


def _file_type(history: Json, stored: Mapping[str, Tensor]) -> int:
    """The preset that made the tensors, or that their file declared; else their commonest type."""
    # A cast leaves no trace in the history, so that is believed only while blocks remain.
    if any(tensor.encoding for tensor in stored.values()):
        if history.get("operation") == "quantize" and history["options"].get("type") in _FILE_TYPES:
            return _FILE_TYPES[history["options"]["type"]]
        if (declared := history.get("gguf", {}).get(_FILE_TYPE)) is not None:
            return int(declared) % 2**32
    types = Counter(tensor.stored_as for tensor in _matrices(stored))
    return _FILE_TYPES.get(types.most_common(1)[0][0], 0)


def _matrices(stored: Mapping[str, Tensor]) -> list[Tensor]:
    """The larger half, which routers, convolutions and tables of positions are not among."""
    matrices = [tensor for tensor in stored.values() if len(tensor.shape) > 1]
    return sorted(matrices, key=lambda tensor: tensor.size)[len(matrices) // 2 :]
