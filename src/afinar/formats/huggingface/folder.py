"""Hugging Face folders: weights, in one file or in shards, beside their side files."""

import re
from collections.abc import Callable
from pathlib import Path

from afinar.checkpoint import Checkpoint, Json, SideFiles, Tensor
from afinar.checkpoint.names import natural_order
from afinar.checkpoint.side_files import (
    ADAPTER_CONFIG,
    CARRIED_FILES,
    MODEL_CARD,
    PROVENANCE,
    dump_json,
)
from afinar.errors import InputError, refuse_any
from afinar.formats import provenance, safetensors
from afinar.storage import safe_paths
from afinar.storage.disk import FilePlan
from afinar.storage.model_folders import (
    ADAPTER_WEIGHTS,
    ENTRY_POINTS,
    INDEX_SUFFIX,
    WEIGHTS,
    belongs_to_model,
    holds_weights,
    shard_map,
)

DEFAULT_SHARD_BYTES = 5 * 10**9

LFS_POINTER = b"version https://git-lfs"

_SAVED_TOKEN = re.compile(rb'("(?:use_auth_|hub_)?token"\s*:\s*)"hf_\w{20,}"')
"""Old releases of transformers saved the user's hub token among a tokenizer's settings."""


def read(path: Path, read_file: Callable[[Path], Checkpoint]) -> Checkpoint:
    """Open the folder, with `read_file` to open each file of weights."""
    links = (path / name for name in (*CARRIED_FILES, PROVENANCE))
    refuse_any(
        [link.name for link in links if link.is_symlink() and not link.exists()],
        f"{path} has links that lead nowhere",
        "Copy the model again with the files that its links point to, as `cp -rL` does.",
    )
    entry_point = next((path / name for name in ENTRY_POINTS if (path / name).is_file()), None)
    if entry_point is None:
        raise InputError(
            f"{path} holds no model: it has none of {', '.join(ENTRY_POINTS)}. "
            "For weights under another name, give the file itself."
        )
    for name in (entry_point.relative_to(path), *CARRIED_FILES, PROVENANCE):
        if (path / name).is_file():
            safe_paths.check_inside(path / name, path)
    shards = shard_map(entry_point)
    used = sorted(set(shards.values())) if shards else [entry_point.relative_to(path).as_posix()]
    refuse_any(
        [name for name in used if not safe_paths.is_file(path / name)],
        f"{entry_point} names shards that are missing",
        "Download or copy the model again.",
    )
    for name in used:
        safe_paths.check_inside(path / name, path)
    opened = {name: read_file(path / name) for name in used}
    shards = shards or dict.fromkeys(opened[used[0]], used[0])
    refuse_any(
        [
            f"{name} is not in {shard}"
            for name, shard in shards.items()
            if name not in opened[shard] and name not in opened[shard].aliases
        ],
        f"{entry_point} does not fit its shards",
    )
    # An index may list a tied tensor by any of its names.
    shards = {opened[at].aliases.get(name, name): at for name, at in shards.items()} | shards
    warnings = [warning for shard in opened.values() for warning in shard.warnings]
    stem, suffix = entry_point.name.split(".")[:2]
    strays = [file.name for file in entry_point.parent.glob(f"{stem}*.{suffix}")]
    strays = [name for name in strays if holds_weights(name) and name not in used]
    strays += [name for shard in opened.values() for name in shard if name not in shards]
    if strays:
        listed = ", ".join(sorted(strays))
        warnings.append(f"{path}: ignored, since {entry_point.name} omits them: {listed}")

    side = [path / name for name in CARRIED_FILES if (path / name).is_file()]
    if path / ADAPTER_CONFIG in side and not stem.startswith("adapter"):
        side.remove(path / ADAPTER_CONFIG)
        warnings.append(f"{path}: read the full weights, and not the adapter beside them.")
    ties = {alias: name for shard in opened.values() for alias, name in shard.aliases.items()}
    names = sorted((name for name in shards if name in opened[shards[name]]), key=natural_order)
    unread = [entry.name for entry in sorted(path.iterdir()) if _is_unread(entry, entry_point)]
    return Checkpoint(
        {name: opened[shards[name]][name] for name in names},
        SideFiles({file.name: _side_file(file) for file in side}),
        provenance=_history(path, is_adapter=path / ADAPTER_CONFIG in side),
        sources=frozenset({entry_point, *side}).union(
            *(shard.sources for shard in opened.values())
        ),
        warnings=tuple(warnings),
        ties=ties,
        container=opened[used[0]].container,
        left_out=(*(part for shard in opened.values() for part in shard.left_out), *unread),
    )


def _side_file(path: Path) -> bytes:
    if (content := safe_paths.read_small(path)).startswith(LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its repository.")
    return _SAVED_TOKEN.sub(rb"\1null", content) if path.name.endswith("config.json") else content


def _history(path: Path, is_adapter: bool) -> Json:
    if not (record := path / PROVENANCE).is_file():
        return {}
    content = safe_paths.read_small(record)
    try:
        return provenance.parsed(content) if is_adapter else provenance.recalled(content)
    except InputError as error:
        raise InputError(
            f"{path}: {error} It says how the adapter is to be folded. Download or copy it again."
        ) from None


def _is_unread(entry: Path, entry_point: Path) -> bool:
    is_hidden = entry.name.startswith(".")
    is_read = entry_point.is_relative_to(entry) or entry.name.startswith(entry_point.name)
    return entry.name == MODEL_CARD or not (is_hidden or is_read or belongs_to_model(entry.name))


def plan(model: Checkpoint, shard_bytes: int) -> dict[str, FilePlan]:
    """The folder's files by name."""
    contents = {**model.files, PROVENANCE: dump_json(provenance.record(model))}
    if ADAPTER_CONFIG in model.files:
        shards = {ADAPTER_WEIGHTS: dict(model)}
    elif len(groups := _split(model, shard_bytes)) == 1:
        shards = {WEIGHTS: groups[0]}
    else:
        shards = {
            f"model-{number:05}-of-{len(groups):05}.safetensors": group
            for number, group in enumerate(groups, 1)
        }
        weight_map = {name: shard for shard, group in shards.items() for name in group}
        index = {"metadata": {"total_size": model.nbytes}, "weight_map": weight_map}
        contents[WEIGHTS + INDEX_SUFFIX] = dump_json(index)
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
