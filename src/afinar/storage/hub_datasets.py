"""Fetching one split of a data set from the Hugging Face Hub, laid out as the hub documents it."""

import glob
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from afinar import progress
from afinar.checkpoint.side_files import MODEL_CARD, Json
from afinar.errors import InputError, choose
from afinar.storage.hub import retrying, talking_to_hub

_REFERENCE = re.compile(
    r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:@([^\s:]+))?(?::(?:([^/]+)/)?(\w+))?", re.ASCII
)
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_NOT_DATA = (MODEL_CARD, "config.json", "dataset_info.json", "dataset_infos.json", "state.json")


class Reference(NamedTuple):
    repository: str
    revision: str | None
    subset: str | None
    split: str | None


def parse(text: str) -> Reference | None:
    """`owner/name@revision:subset/split`, of which only the first two words are needed."""
    found = _REFERENCE.fullmatch(text)
    return Reference(*found.groups()) if found else None


def split_of(name: str) -> str | None:
    """The split that a file's name, or that of its folder, speaks of."""
    if shard := _SHARD.match(name.rpartition("/")[2]):
        return shard[1]
    named = (
        s for s, words in _SPLIT_WORDS.items() if re.search(rf"(?<![a-z])({words})(?![a-z])", name)
    )
    return next(named, None)


def fetch_split(reference: Reference, is_data: Callable[[str], bool]) -> tuple[str, list[Path]]:
    """The split's name and its cached files. The default is `train`, or the only split."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download

    repository, revision, subset, split = reference
    with (
        talking_to_hub(repository, revision, "data set"),
        progress.waiting(f"Fetching {repository}"),
    ):
        offline = _is_out_of_reach(repository, revision)

        def download(at: str | None, names: Sequence[str]) -> Path:
            wanted = [glob.escape(name) for name in names]
            settings: dict[str, Any] = {"allow_patterns": wanted, "local_files_only": offline}
            get = partial(snapshot_download, repository, repo_type="dataset", revision=at)
            return Path(retrying(lambda: get(**settings)))

        folder = download(revision, [MODEL_CARD])
        tree = get_cached_repo_tree(repository, repo_type="dataset", revision=folder.name)
        names = sorted(
            f.path for f in tree if is_data(f.path) and Path(f.path).name not in _NOT_DATA
        )
        subsets = _subsets(folder / MODEL_CARD, repository)
        if not (splits := _splits(_subset(subsets, subset, repository), names)):
            raise InputError(f"{repository} has no data file{f' in {subset}' if subset else ''}.")
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        chosen = choose(splits, split, f"split of {repository}")
        download(folder.name, chosen)
    return split, [folder / name for name in chosen]


def _is_out_of_reach(repository: str, revision: str | None) -> bool:
    """Whether to make do with the cache. A download would wait for a silent hub without end."""
    from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree

    is_cached = False
    with suppress(errors.CachedRepoTreeNotFoundError):
        is_cached = bool(get_cached_repo_tree(repository, repo_type="dataset", revision=revision))
    try:
        ask = partial(HfApi().dataset_info, repository, revision=revision)
        retrying(lambda: ask(timeout=constants.HF_HUB_ETAG_TIMEOUT), is_cached)
    except Exception as error:
        if not is_cached:
            raise
        if not isinstance(error, errors.OfflineModeIsEnabled):
            progress.say(f"Using the cached {repository}, since the hub does not supply it.")
        return True
    return False


def _subsets(card: Path, repository: str) -> dict[str, Json]:
    """The `configs` of a data set's card, by name."""
    from huggingface_hub import metadata_load

    try:
        configs = ((metadata_load(card) if card.is_file() else None) or {}).get("configs") or []
        return {
            str(config["config_name"]): config for config in configs if isinstance(config, dict)
        }
    except Exception as error:  # YAML that is not as documented can end in any type of exception
        raise InputError(f"The configs in {repository}'s card cannot be read: {error!r}.") from None


def _subset(subsets: dict[str, Json], named: str | None, repository: str) -> Json:
    """Where a card lists none, a subset is a folder."""
    if not subsets:
        return {"data_dir": named}
    defaults = [name for name, each in subsets.items() if each.get("default") or name == "default"]
    if not (named or defaults) and len(subsets) > 1:
        raise InputError(
            f"{repository} has the subsets {', '.join(subsets)}. Name one and its split, as in "
            f"{repository}:{next(iter(subsets))}/train."
        )
    return choose(subsets, named or next(iter(defaults or subsets)), f"subset of {repository}")


def _splits(subset: Json, names: list[str]) -> dict[str, list[str]]:
    """The files of each split: as the card lists them, or else by their names."""
    folder = f"{str(subset['data_dir']).strip('/')}/" if subset.get("data_dir") else ""
    inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    if listed := _listed(subset.get("data_files")):
        entries = [each if isinstance(each, dict) else {"path": each} for each in listed]
        found = [
            (str(entry.get("split", "train")), name)
            for entry in entries
            for name in inside
            if _matches(name, entry.get("path"))
        ]
    else:
        found = [(split, name) for name in inside if (split := split_of(name))]
        found = found or [("train", name) for name in inside]
    splits: dict[str, list[str]] = {}
    for split, name in dict.fromkeys(found):
        splits.setdefault(split, []).append(folder + name)
    return splits


def _matches(name: str, patterns: Any) -> bool:
    """A * stays within a folder, and ** does not."""
    return any(
        fnmatchcase(name, pattern.replace("**/", "*"))
        and ("**" in pattern or name.count("/") == pattern.count("/"))
        for pattern in (str(each).removeprefix("./") for each in _listed(patterns))
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
