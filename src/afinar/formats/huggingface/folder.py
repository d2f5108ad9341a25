"""Hugging Face folders: weights, in one file or in shards, beside their side files."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from afinar.checkpoint import Checkpoint, Json, SideFiles, Tensor
from afinar.checkpoint.names import natural_order
from afinar.checkpoint.side_files import (
    ADAPTER_CONFIG,
    CONFIG,
    MODEL_CARD,
    NAMED_WEIGHTS,
    PROVENANCE,
    dump_json,
)
from afinar.errors import InputError, refuse_any
from afinar.formats import provenance, safetensors
from afinar.formats.huggingface import cards
from afinar.storage import model_folders, safe_paths
from afinar.storage.disk import FilePlan
from afinar.storage.model_folders import ADAPTER_WEIGHTS, INDEX_SUFFIX, WEIGHTS, holds_weights

DEFAULT_SHARD_BYTES = 5 * 10**9

LFS_POINTER = b"version https://git-lfs"

_SAVED_TOKEN = re.compile(rb'("(?:use_auth_|hub_)?token"\s*:\s*)"hf_\w{20,}"')
"""Old releases of transformers saved the user's hub token among a tokenizer's settings."""


def read(path: Path, read_file: Callable[[Path], Checkpoint]) -> Checkpoint:
    """Open the folder, with `read_file` to open each file of weights."""
    side = model_folders.side_files(path)
    links = (path / name for name in (*side, PROVENANCE))
    refuse_any(
        [link.name for link in links if link.is_symlink() and not link.exists()],
        f"{path} has links that lead nowhere",
        "Copy the model again with the files that its links point to, as `cp -rL` does.",
    )
    if (first := model_folders.entry_point(path)) is None:
        raise InputError(model_folders.no_model(path))
    for name in (first, *side, PROVENANCE):
        safe_paths.check_inside(path / name, path)
    stored = _read_weights(path, first, read_file)
    warnings = list(stored.warnings)
    if ADAPTER_CONFIG in side and not first.startswith("adapter"):
        side.remove(ADAPTER_CONFIG)
        warnings.append(f"{path}: read the full weights, and not the adapter beside them.")
    files = SideFiles({name: side_file(path / name) for name in side})
    known = {*model_folders.weight_files(path), *side, PROVENANCE}
    unread = [n for n in model_folders.other_files(path, known) if not _goes_unsaid(n)]
    return replace(
        stored,
        files=_without_named_weights(files),
        provenance=_history(path, is_adapter=ADAPTER_CONFIG in side),
        sources=stored.sources | {path / name for name in side},
        warnings=tuple(warnings),
        left_out=(*stored.left_out, *unread),
        licences=cards.licences_in(path),
    )


def _read_weights(path: Path, first: str, read_file: Callable[[Path], Checkpoint]) -> Checkpoint:
    entry_point = path / first
    shards = model_folders.shard_map(entry_point)
    used = sorted(set(shards.values())) if shards else [first]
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
    stem, suffix = first.partition(".")[0], Path(used[0]).suffix
    alike = (n for n in safe_paths.entries(path) if n.startswith(stem) and suffix in n)
    strays = [n for n in alike if holds_weights(n) and n != first and n not in opened]
    strays += [name for shard in opened.values() for name in shard if name not in shards]
    if strays:
        why = "omits them" if first.endswith(INDEX_SUFFIX) else "comes first, as in transformers"
        warnings.append(f"{path}: ignored, since {first} {why}: {', '.join(sorted(strays))}")
    names = sorted((name for name in shards if name in opened[shards[name]]), key=natural_order)
    return Checkpoint(
        {name: opened[shards[name]][name] for name in names},
        sources=frozenset({entry_point}).union(*(shard.sources for shard in opened.values())),
        warnings=tuple(warnings),
        ties={alias: name for shard in opened.values() for alias, name in shard.aliases.items()},
        container=opened[used[0]].container,
        left_out=tuple(part for shard in opened.values() for part in shard.left_out),
    )


def read_side_files(path: Path) -> SideFiles:
    """Of a folder that need have no weights."""
    names = model_folders.side_files(path)
    for name in names:
        safe_paths.check_inside(path / name, path)
    return SideFiles({name: side_file(path / name) for name in names})


def _without_named_weights(files: SideFiles) -> SideFiles:
    """An output's weights have the usual name."""
    if NAMED_WEIGHTS.encode() not in files.get(CONFIG, b""):
        return files
    config = {key: value for key, value in files.json(CONFIG).items() if key != NAMED_WEIGHTS}
    return files.replacing({CONFIG: dump_json(config)})


def side_file(path: Path) -> bytes:
    if (content := safe_paths.read_small(path)).startswith(LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its repository.")
    return _SAVED_TOKEN.sub(rb"\1null", content) if path.name.endswith("config.json") else content


def _history(path: Path, is_adapter: bool) -> Json:
    if not safe_paths.is_file(record := path / PROVENANCE):
        return {}
    content = safe_paths.read_small(record)
    try:
        return provenance.parsed(content) if is_adapter else provenance.recalled(content)
    except InputError as error:
        raise InputError(
            f"{path}: {error} It says how the adapter is to be folded. Download or copy it again."
        ) from None


def _goes_unsaid(name: str) -> bool:
    """Hidden files, and the same weights in another format."""
    return name.startswith(".") or holds_weights(name)


def plan(model: Checkpoint, shard_bytes: int) -> dict[str, FilePlan]:
    """The folder's files by name."""
    contents = {**model.files, PROVENANCE: dump_json(provenance.record(model))}
    if "operation" in model.provenance or model.licences:
        contents[MODEL_CARD] = cards.card(model)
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
