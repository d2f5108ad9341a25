"""Which files make up a model's folder: for reading, fetching, replacing and uploading one.

Files go by their paths within the folder, with forward slashes.
"""

import json
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from afinar.checkpoint.own_code import may_name_code, own_code
from afinar.checkpoint.side_files import (
    CONFIG,
    GENERATION_CONFIG,
    MODULES,
    NAMED_TEMPLATES,
    NAMED_WEIGHTS,
    TOKENIZER,
    is_carried,
    parse_json,
)
from afinar.errors import InputError
from afinar.storage import safe_paths

WEIGHTS = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MLX_ADAPTER_WEIGHTS = "adapters.safetensors"
INDEX_SUFFIX = ".index.json"
_PICKLED_WEIGHTS = "pytorch_model.bin"

ENTRY_POINTS = (
    *(WEIGHTS, WEIGHTS + INDEX_SUFFIX),
    *(_PICKLED_WEIGHTS, _PICKLED_WEIGHTS + INDEX_SUFFIX),
    *(ADAPTER_WEIGHTS, "adapter_model.bin", MLX_ADAPTER_WEIGHTS),
    *("model.onnx", "onnx/model.onnx"),
)
"""The files that lead to a folder's weights, in transformers' order."""

_ANY_WEIGHTS = re.compile(
    r"(model|adapter_model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_CARRIED_FOLDERS = (NAMED_TEMPLATES, "custom_generate", "audio_tokenizer")
"""Where transformers looks for more, unasked."""


def holds_weights(file_name: str) -> bool:
    return _ANY_WEIGHTS.fullmatch(file_name) is not None


def entry_point(folder: Path) -> str | None:
    """The file that leads to the weights. A config may name its own."""
    named = _peek(folder, CONFIG, dict).get(NAMED_WEIGHTS)
    names = [named] if isinstance(named, str) and _is_inside(named) else []
    return next((n for n in (*names, *ENTRY_POINTS) if safe_paths.is_file(folder / n)), None)


def no_model(folder: object) -> str:
    return (
        f"{folder} holds no model: it has none of {', '.join(ENTRY_POINTS)}. "
        "For weights under another name, give the file itself."
    )


def weight_files(folder: Path) -> list[str]:
    """The entry point, and the files that it refers to."""
    if (first := entry_point(folder)) is None:
        return []
    beside = [path.relative_to(folder).as_posix() for path in external_data(folder / first)]
    return [first, *beside, *sorted(set((shard_map(folder / first) or {}).values()))]


def external_data(path: Path) -> list[Path]:
    """That of an ONNX file, which exporters name after it."""
    names = safe_paths.entries(path.parent) if path.suffix == ".onnx" else []
    return [path.with_name(n) for n in names if n.startswith(path.name) and n != path.name]


def shard_map(index: Path) -> dict[str, str] | None:
    """Each tensor's shard according to an index; None if the file is no index."""
    if not index.name.endswith(INDEX_SUFFIX):
        return None
    shards = parse_json(safe_paths.read_small(index), index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{index} has no weight_map, so it is not an index of shards.")
    for shard in shards.values():
        if not isinstance(shard, str) or re.search(r"[/\\:]|^\.*$", shard):
            raise InputError(f"{index} names a shard outside its folder: {shard!r}.")
    return shards


def side_files(folder: Path) -> list[str]:
    """Every file, other than the weights, that bears on what the model computes."""
    names = [CONFIG, GENERATION_CONFIG, TOKENIZER, *filter(is_carried, safe_paths.entries(folder))]
    for subfolder in _carried_folders(folder):
        inside = list(_files_under(folder, subfolder))
        twins = {n.replace(WEIGHTS, _PICKLED_WEIGHTS) for n in inside if n.endswith(WEIGHTS)}
        names += [name for name in inside if name not in twins]
    names = [n for n in dict.fromkeys(names) if _is_file_or_link(folder / n)]
    for name in names:  # which grows, since code imports more code
        imported = own_code(name, _content(folder, name)) if may_name_code(name) else []
        names += [n for n in imported if n not in names and safe_paths.is_file(folder / n)]
    return names


def other_files(folder: Path, known: Collection[str], under: str = "") -> list[str]:
    """What the folder has besides `known`. A subfolder that has none of those is named whole."""
    others, shared = [], {name.rpartition("/")[0] + "/" for name in known}
    for name in (under + entry for entry in safe_paths.entries(folder / under)):
        if any(place.startswith(f"{name}/") for place in shared):
            others += other_files(folder, known, f"{name}/")
        elif not safe_paths.is_dir(folder / name):
            others += [] if name in known else [name]
        elif name not in _carried_folders(folder) or safe_paths.entries(folder / name):
            others.append(f"{name}/")
    return others


def _carried_folders(folder: Path) -> list[str]:
    """transformers' own, and those of a sentence-transformers model's modules."""
    modules = [each for each in _peek(folder, MODULES, list) if isinstance(each, dict)]
    named = [path for each in modules if _is_inside(path := str(each.get("path") or ""))]
    return [n for n in dict.fromkeys([*_CARRIED_FOLDERS, *named]) if safe_paths.is_dir(folder / n)]


def _files_under(folder: Path, subfolder: str) -> Iterator[str]:
    for entry in safe_paths.entries(folder / subfolder):
        name = f"{subfolder}/{entry}"
        if entry.startswith(".") or entry == "__pycache__":
            continue
        if safe_paths.is_dir(folder / name) and not (folder / name).is_symlink():
            yield from _files_under(folder, name)
        else:
            yield name


def _is_file_or_link(path: Path) -> bool:
    """A link that leads nowhere must not pass for a file that is absent."""
    return safe_paths.is_file(path) or path.is_symlink()


def _is_inside(name: str) -> bool:
    return name == posixpath.normpath(name) and not re.search(r"^[./]|[\\:\0]", name)


def _content(folder: Path, name: str) -> bytes:
    """Nothing, for a file that cannot be read. The folder's reader will say why."""
    with suppress(InputError):
        if safe_paths.is_file(folder / name):
            safe_paths.check_inside(folder / name, folder)
            return safe_paths.read_small(folder / name)
    return b""


def _peek(folder: Path, name: str, kind: type) -> Any:
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(_content(folder, name)), kind):
            return document
    return kind()
