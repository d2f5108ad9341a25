"""Which files make up a model's folder, for fetching one and for replacing one."""

import re
from pathlib import Path

from afinar.checkpoint.side_files import CARRIED_FILES, METRICS, MODEL_CARD, PROVENANCE, parse_json
from afinar.errors import InputError
from afinar.storage import safe_paths

WEIGHTS = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
INDEX_SUFFIX = ".index.json"

ENTRY_POINTS = (
    *(WEIGHTS + INDEX_SUFFIX, WEIGHTS),
    *("pytorch_model.bin" + INDEX_SUFFIX, "pytorch_model.bin"),
    *(ADAPTER_WEIGHTS, "adapter_model.bin"),
    *("model.onnx", "onnx/model.onnx"),
)
"""The files that lead to a folder's weights, the preferred one first."""

_ANY_WEIGHTS = re.compile(
    r"(model|adapter_model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


def belongs_to_model(file_name: str) -> bool:
    """Whether replacing a model folder may remove this file."""
    ours = (*CARRIED_FILES, MODEL_CARD, METRICS, PROVENANCE, ".DS_Store")
    return file_name in ours or holds_weights(file_name)


def holds_weights(file_name: str) -> bool:
    return _ANY_WEIGHTS.fullmatch(file_name) is not None


def shard_map(entry_point: Path) -> dict[str, str] | None:
    """Each tensor's shard according to an index; None if `entry_point` is no index."""
    if not entry_point.name.endswith(INDEX_SUFFIX):
        return None
    shards = parse_json(safe_paths.read_small(entry_point), entry_point).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{entry_point} has no weight_map, so it is not an index of shards.")
    for shard in shards.values():
        if not isinstance(shard, str) or re.search(r"[/\\:]|^\.*$", shard):
            raise InputError(f"{entry_point} names a shard outside its folder: {shard!r}.")
    return shards
