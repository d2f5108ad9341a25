"""Hugging Face folders: safetensors weights, in one file or in shards, beside their side files."""

import re
from collections.abc import Callable
from pathlib import Path

from afinar.checkpoint import Checkpoint, SideFiles, Tensor
from afinar.checkpoint.names import natural_order
from afinar.checkpoint.side_files import (
    ADAPTER_CONFIG,
    CARRIED_FILES,
    MODEL_CARD,
    dump_json,
    parse_json,
)
from afinar.errors import InputError, refuse_any
from afinar.formats import provenance, safetensors
from afinar.formats.disk import FilePlan

_WEIGHTS = "model.safetensors"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_INDEX_SUFFIX = ".index.json"

ENTRY_POINTS = (_WEIGHTS + _INDEX_SUFFIX, _WEIGHTS, _ADAPTER_WEIGHTS)
"""The files that lead to a folder's weights, the preferred one first."""

DEFAULT_SHARD_BYTES = 5 * 10**9

_ANY_WEIGHTS = re.compile(
    r"(model|adapter_model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


def belongs_to_model(file_name: str) -> bool:
    """Whether replacing a model folder may remove this file."""
    ours = (*CARRIED_FILES, MODEL_CARD, provenance.FILE_NAME, ".DS_Store")
    return file_name in ours or holds_weights(file_name)


def holds_weights(file_name: str) -> bool:
    return _ANY_WEIGHTS.fullmatch(file_name) is not None


def shard_map(entry_point: Path) -> dict[str, str] | None:
    """Each tensor's shard according to an index; None if `entry_point` is no index."""
    if not entry_point.name.endswith(_INDEX_SUFFIX):
        return None
    shards = parse_json(entry_point.read_bytes(), entry_point).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{entry_point} has no weight_map, so it is not an index of shards.")
    for shard in shards.values():
        if not isinstance(shard, str) or re.search(r"[/\\:]|^\.*$", shard):
            raise InputError(f"{entry_point} names a shard outside its folder: {shard!r}.")
    return shards


def read(path: Path, read_file: Callable[[Path], Checkpoint]) -> Checkpoint:
    """Open the folder, with `read_file` to open each file of weights."""
    entry_point = next((path / name for name in ENTRY_POINTS if (path / name).is_file()), None)
    if entry_point is None:
        raise InputError(f"{path} holds no model: it has none of {', '.join(ENTRY_POINTS)}.")
    shards = shard_map(entry_point)
    used = sorted(set(shards.values())) if shards else [entry_point.name]
    refuse_any(
        [name for name in used if not (path / name).is_file()],
        f"{entry_point} names shards that are missing",
        "Download or copy the model again.",
    )
    opened = {name: read_file(path / name) for name in used}
    shards = shards or dict.fromkeys(opened[entry_point.name], entry_point.name)
    refuse_any(
        [
            f"{name} is not in {shard}"
            for name, shard in shards.items()
            if name not in opened[shard]
        ],
        f"{entry_point} does not fit its shards",
    )
    warnings = [warning for shard in opened.values() for warning in shard.warnings]
    strays = [file.name for file in path.glob("model*.safetensors") if file.name not in used]
    strays += [name for shard in opened.values() for name in shard if name not in shards]
    if strays:
        warnings.append(f"{path}: ignored, since {entry_point.name} omits them: {sorted(strays)}")

    side = [path / name for name in CARRIED_FILES if (path / name).is_file()]
    record = path / provenance.FILE_NAME
    return Checkpoint(
        {name: opened[shards[name]][name] for name in sorted(shards, key=natural_order)},
        SideFiles({file.name: file.read_bytes() for file in side}),
        provenance=provenance.recalled(record.read_bytes() if record.is_file() else None),
        sources=frozenset({entry_point, *side, *(path / name for name in used)}),
        warnings=tuple(warnings),
    )


def plan(model: Checkpoint, shard_bytes: int) -> dict[str, FilePlan]:
    """The folder's files by name."""
    contents = {**model.files, provenance.FILE_NAME: dump_json(provenance.record(model))}
    if ADAPTER_CONFIG in model.files:
        shards = {_ADAPTER_WEIGHTS: dict(model)}
    elif len(groups := _split(model, shard_bytes)) == 1:
        shards = {_WEIGHTS: groups[0]}
    else:
        shards = {
            f"model-{number:05}-of-{len(groups):05}.safetensors": group
            for number, group in enumerate(groups, 1)
        }
        weight_map = {name: shard for shard, group in shards.items() for name in group}
        index = {"metadata": {"total_size": model.nbytes}, "weight_map": weight_map}
        contents[_WEIGHTS + _INDEX_SUFFIX] = dump_json(index)
    return {
        **{name: FilePlan.of(content) for name, content in contents.items()},
        **{name: safetensors.plan_tensors(group, {}) for name, group in shards.items()},
    }


def _split(model: Checkpoint, shard_bytes: int) -> list[dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, tensor in model.items():
        if filled and filled + tensor.nbytes > shard_bytes:
            groups.append({})
            filled = 0
        groups[-1][name] = tensor
        filled += tensor.nbytes
    return groups
