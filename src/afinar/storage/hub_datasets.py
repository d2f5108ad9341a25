"""Fetching one split of a data set from the Hugging Face Hub, laid out as the hub documents it."""

import glob
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from afinar import progress
from afinar.checkpoint.side_files import MODEL_CARD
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
        splits = _splits(_subsets(folder / MODEL_CARD, repository), subset, names, repository)
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        chosen = choose(splits, split, f"split of {repository}")
        download(folder.name, chosen)
    return split, [folder / name for name in chosen]


def _is_out_of_reach(repository: str, revision: str | None) -> bool:
    """Whether to make do with the cache. A download would wait for a silent hub without end."""
    from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree

    try:
        ask = partial(HfApi().dataset_info, repository, revision=revision)
        retrying(lambda: ask(timeout=constants.HF_HUB_ETAG_TIMEOUT))
    except Exception as error:
        try:
            get_cached_repo_tree(repository, repo_type="dataset", revision=revision)
        except errors.CachedRepoTreeNotFoundError:
            raise error from None
        if not isinstance(error, errors.OfflineModeIsEnabled):
            progress.say(f"Using the cached {repository}, since the hub does not supply it.")
        return True
    return False


def _subsets(card: Path, repository: str) -> dict[str, dict[str, Any]]:
    """The `configs` of a data set's card, by name."""
    from huggingface_hub import metadata_load

    try:
        configs = ((metadata_load(card) if card.is_file() else None) or {}).get("configs") or []
        return {
            str(config["config_name"]): config for config in configs if isinstance(config, dict)
        }
    except Exception as error:  # YAML that is not as documented can end in any type of exception
        raise InputError(f"The configs in {repository}'s card cannot be read: {error!r}.") from None


def _splits(
    subsets: dict[str, dict[str, Any]], named: str | None, names: list[str], repository: str
) -> dict[str, list[str]]:
    """The files of each split: as the card lists them, or else by their names."""
    defaults = [name for name, each in subsets.items() if each.get("default") or name == "default"]
    if not named and len(subsets) > 1 and not defaults:
        raise InputError(
            f"{repository} has the subsets {', '.join(subsets)}. Name one and its split, as in "
            f"{repository}:{next(iter(subsets))}/train."
        )
    config: dict[str, Any] = {"data_dir": named}
    if subsets:
        config = choose(subsets, named or [*defaults, *subsets][0], f"subset of {repository}")
    folder = f"{str(config['data_dir']).strip('/')}/" if config.get("data_dir") else ""
    inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    splits: dict[str, list[str]] = {}
    for entry in _listed(config.get("data_files")):
        split, patterns = (
            (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        )
        splits.setdefault(split, []).extend(name for name in inside if _matches(name, patterns))
    if not config.get("data_files"):
        by_name = {name: split for name in inside if (split := split_of(name))}
        for name, split in (by_name or dict.fromkeys(inside, "train")).items():
            splits.setdefault(split, []).append(name)
    if not any(splits.values()):
        raise InputError(f"{repository} has no data file{f' in {folder}' if folder else ''}.")
    return {split: [folder + name for name in files] for split, files in splits.items() if files}


def _matches(name: str, patterns: Any) -> bool:
    """A * stays within a folder, and ** does not."""
    return any(
        fnmatchcase(name, pattern.replace("**/", "*"))
        and ("**" in pattern or name.count("/") == pattern.count("/"))
        for pattern in (str(each).removeprefix("./") for each in _listed(patterns))
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
