"""Language models in GGUF files. Inside afinar they keep transformers' names and layout."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from afinar.architectures import rotary, settings, tensors, tokenizer
from afinar.architectures.families import family_named, family_of
from afinar.architectures.metadata import Metadata, scalar
from afinar.checkpoint import Checkpoint, Json, SideFiles, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.side_files import CONFIG, dump_json
from afinar.errors import InputError
from afinar.formats import gguf_container, provenance
from afinar.formats.disk import FilePlan

_FILE_TYPE = "general.file_type"
_FILE_TYPES = {
    "float32": 0,
    "float16": 1,
    "bfloat16": 32,
    "q4_0": 2,
    "q4_1": 3,
    "q8_0": 7,
    "q5_0": 8,
    "q5_1": 9,
    "q2_k": 10,
    "q6_k": 18,
    "q3_k_s": 11,
    "q3_k_m": 12,
    "q3_k_l": 13,
    "q3_k": 12,
    "q4_k_s": 14,
    "q4_k_m": 15,
    "q4_k": 15,
    "q5_k_s": 16,
    "q5_k_m": 17,
    "q5_k": 17,
}
"""llama.cpp's number for each preset, and for a file that is mostly of one type."""


def recognises(start: bytes) -> bool:
    return start.startswith(gguf_container.MAGIC)


def read(path: Path) -> Checkpoint:
    metadata, stored = gguf_container.read(path)
    try:
        weights, files = _imported(metadata, stored)
        file_type = scalar(metadata, _FILE_TYPE, int)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    record = provenance.recalled(metadata.get(provenance.METADATA_KEY))
    return Checkpoint(
        weights,
        files,
        provenance=record | {"gguf": {_FILE_TYPE: file_type}},
        sources=frozenset({path}),
    )


def _imported(
    metadata: Metadata, stored: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], SideFiles]:
    family = family_named(scalar(metadata, "general.architecture", str))
    prefix = f"{family.name}."
    own = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    found = settings.from_metadata(own, family, len(stored))
    found |= tensors.implied_settings(stored, family)
    learned = {name: tensor for name, tensor in stored.items() if name not in rotary.TENSORS}
    weights = tensors.from_gguf(learned, found, family)
    config = settings.to_config(found | rotary.from_gguf(own, stored, found, family), family)
    return weights, SideFiles({CONFIG: dump_json(config), **tokenizer.from_metadata(metadata)})


def plan(model: Checkpoint) -> FilePlan:
    family = family_of(model.config)
    found = settings.of_config(model.config, family)
    rope, divisors = rotary.to_gguf(found, family)
    own = settings.to_metadata(found, family) | rope
    stored = {
        name: tensor if len(tensor.shape) > 1 else tensor.astype(FLOAT32)
        for name, tensor in (divisors | tensors.to_gguf(model, found, family)).items()
    }
    vocabulary = stored[tensors.EMBEDDING].height
    metadata = {
        "general.architecture": family.name,
        "general.type": "model",
        _FILE_TYPE: np.uint32(_file_type(model.provenance, stored)),
        "general.quantization_version": np.uint32(2),
        provenance.METADATA_KEY: provenance.record_text(model),
        f"{family.name}.vocab_size": np.uint32(vocabulary),
        **{f"{family.name}.{key}": value for key, value in own.items()},
        **tokenizer.to_metadata(model.files, vocabulary),
    }
    return gguf_container.plan(metadata, stored)


def _file_type(history: Json, stored: Mapping[str, Tensor]) -> int:
    """The preset that made the tensors, or that their file declared; else their commonest type."""
    # A cast leaves no trace in the history, so that is believed only while blocks remain.
    if any(tensor.encoding for tensor in stored.values()):
        if history.get("operation") == "quantize" and history["options"]["type"] in _FILE_TYPES:
            return _FILE_TYPES[history["options"]["type"]]
        if (declared := history.get("gguf", {}).get(_FILE_TYPE)) is not None:
            return int(declared)
    types = Counter(tensor.stored_as for tensor in stored.values() if len(tensor.shape) > 1)
    return _FILE_TYPES.get(types.most_common(1)[0][0], 0)
