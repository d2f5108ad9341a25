"""Language models in GGUF files. Inside afinar they keep transformers' names and layout."""

from collections import Counter
from pathlib import Path

import numpy as np

from afinar.architectures import settings, tensors, tokenizer
from afinar.architectures.families import family_named, family_of
from afinar.checkpoint import Checkpoint, SideFiles
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.side_files import CONFIG, dump_json
from afinar.formats import gguf_container, provenance
from afinar.formats.disk import FilePlan

_FILE_TYPES = {"float32": 0, "float16": 1, "q4_0": 2, "q8_0": 7, "bfloat16": 32}


def recognises(start: bytes) -> bool:
    return start.startswith(gguf_container.MAGIC)


def read(path: Path) -> Checkpoint:
    metadata, stored = gguf_container.read(path)
    family = family_named(metadata.get("general.architecture"))
    config = settings.from_metadata(metadata, family)
    config["tie_word_embeddings"] = "output.weight" not in stored
    if "token_embd.weight" in stored:
        config["vocab_size"] = stored["token_embd.weight"].height
    config["attention_bias"] = "blk.0.attn_q.bias" in stored
    config["mlp_bias"] = "blk.0.ffn_up.bias" in stored
    return Checkpoint(
        tensors.from_gguf(stored, config, family),
        SideFiles({CONFIG: dump_json(config), **tokenizer.from_metadata(metadata)}),
        provenance=provenance.recalled(metadata.get(provenance.METADATA_KEY)),
        sources=frozenset({path}),
    )


def plan(model: Checkpoint) -> FilePlan:
    family = family_of(model.config)
    hyperparameters = settings.to_metadata(model.config, family)
    stored = {
        name: tensor if len(tensor.shape) > 1 else tensor.astype(FLOAT32)
        for name, tensor in tensors.to_gguf(model, model.config, family).items()
    }
    types = Counter(tensor.stored_as for tensor in stored.values() if len(tensor.shape) > 1)
    metadata = {
        "general.architecture": family.name,
        "general.type": "model",
        "general.file_type": np.uint32(_FILE_TYPES.get(types.most_common(1)[0][0], 0)),
        "general.quantization_version": np.uint32(2),
        provenance.METADATA_KEY: provenance.record_text(model),
        **hyperparameters,
        **tokenizer.to_metadata(model.files, stored["token_embd.weight"].height),
    }
    return gguf_container.plan(metadata, stored)
