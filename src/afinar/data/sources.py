"""Where rows come from: a file, a folder, a glob, a data set on the hub, or a table in memory."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from afinar.data.files import DOCUMENT_SUFFIXES, TABLE_SUFFIXES, suffix_of
from afinar.data.in_memory import is_table, open_table
from afinar.errors import InputError
from afinar.storage import hub_datasets

Source = Any
"""A path, a string that names one of the others, or a table."""

_MOST_NAMED = 5
_ABOUT_DATA = re.compile(r"(?i)readme|licen[cs]e")


class Located(NamedTuple):
    name: str
    files: Sequence[Path]
    warnings: Sequence[str] = ()


def could_exist(name: str) -> bool:
    """What can be told with no request to the hub."""
    return bool(_is_here(name) or _matches(name) or _on_hub(name))


def name_of(source: Source) -> str:
    """As an output records it: with no folders of this machine."""
    if not isinstance(source, str | os.PathLike):
        return f"the {type(source).__name__}"
    name = os.fspath(source)
    return name if _on_hub(name) and not _is_here(name) else Path(name).name


def digest(source: Source) -> str:
    """The SHA-256 of its files end to end, or of a table's values."""
    found = hashlib.sha256()
    if is_table(source):
        for record in open_table(source).read():
            found.update(ascii(record.values).encode())
    for path in () if is_table(source) else locate(source).files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: found)
    return found.hexdigest()


def under(root: Path, name: str) -> str:
    """A source that a file in `root` names. Only a hub id is left as it is."""
    pattern = str(Path(glob.escape(str(root)), name))
    if _is_here(path := str(root / name)):
        return path
    return pattern if _matches(pattern) else name if _on_hub(name) else path


def locate(source: str | os.PathLike[str]) -> Located:
    """What is here comes first: a file's name may have brackets, or look like a hub id."""
    name = os.fspath(source)
    if _is_here(name):
        return _folder(path) if (path := Path(name)).is_dir() else Located(str(path), [path])
    if matches := _matches(name):
        inside = [_folder(path) if path.is_dir() else Located("", [path]) for path in matches]
        files = dict.fromkeys(file for each in inside for file in each.files)
        return Located(name, list(files), [warning for each in inside for warning in each.warnings])
    if reference := _on_hub(name):
        split, fetched = hub_datasets.fetch_split(reference, _is_data)
        return Located(name if reference.split else f"{name}:{split}", fetched)
    raise InputError(f"{name} is not a file or a folder, and no file matches it.")


def _is_here(name: str) -> bool:
    """Path's own methods raise on too long a name. A pipe could be read only once."""
    return os.path.isfile(name) or os.path.isdir(name)  # noqa: PTH112, PTH113


def _matches(pattern: str) -> list[Path]:
    found = map(Path, glob.glob(pattern, recursive=True) if glob.has_magic(pattern) else ())  # noqa: PTH207
    return sorted(path for path in found if path.is_file() or "**" not in pattern)


def _on_hub(name: str) -> hub_datasets.Reference | None:
    """A mistyped data/train.jsonl is not worth a request."""
    return None if _is_data(name) else hub_datasets.parse(name.replace(os.sep, "/"))


def _is_data(name: str) -> bool:
    return suffix_of(name) in (*DOCUMENT_SUFFIXES, *TABLE_SUFFIXES)


def _folder(folder: Path) -> Located:
    """Its data files at any depth. Beside tables, a README is about them, and not one of them."""
    found = sorted(_visible_files(folder))
    has_tables = any(suffix_of(path.name) in TABLE_SUFFIXES for path in found)
    files = [
        p for p in found if _is_data(p.name) and not (has_tables and _ABOUT_DATA.match(p.name))
    ]
    if not files:
        suffixes = ", ".join((*DOCUMENT_SUFFIXES, *TABLE_SUFFIXES))
        raise InputError(f"{folder} has no file that ends in one of {suffixes}.")
    warnings = []
    if others := sorted(str(path.relative_to(folder)) for path in {*found} - {*files}):
        more = f" and {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
        warnings.append(
            f"{folder}: left out, as not data: {', '.join(others[:_MOST_NAMED])}{more}."
        )
    splits = {hub_datasets.split_of(path.relative_to(folder).as_posix()) for path in files} - {None}
    if has_tables and len(splits) > 1:
        named = " and ".join(sorted(map(str, splits)))
        warnings.append(f"{folder} seems to hold the splits {named}, and all are read as one.")
    return Located(str(folder), files, warnings)


def _visible_files(folder: Path) -> Iterator[Path]:
    """Without hidden files, nor the ~$ files with which Office locks an open one."""
    for path in folder.iterdir():
        if path.name.startswith((".", "~$")):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _visible_files(path)
        else:
            yield path
