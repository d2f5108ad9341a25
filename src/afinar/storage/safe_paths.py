"""The files that belong with another. Neither a name nor a link may lead out of their folder.

Otherwise a downloaded model could have any file on this machine copied into an output.
"""

import os
from pathlib import Path

from afinar import limits
from afinar.errors import InputError
from afinar.storage import remote
from afinar.storage.disk import InputFile


def check_inside(path: Path, *folders: Path) -> None:
    """Refuse a path that does not end, once links are followed, in one of the folders."""
    real = _real(path)
    if not any(real.is_relative_to(home) for folder in folders for home in _homes(_real(folder))):
        raise InputError(
            f"{path} is a link out of its folder, to {real}, and afinar does not follow those. "
            "If that file belongs to the model, put a copy or a hard link in its place."
        )


def folders_of(named: Path) -> tuple[Path, Path]:
    """Where a file's companions may be. The user named it, so it may itself be a link."""
    return named.parent, _real(named).parent


def is_file(path: Path) -> bool:
    """Here or on the hub. Path.is_file would raise on a name that is too long."""
    return os.path.isfile(path) or remote.find(path) is not None  # noqa: PTH113


def is_dir(path: Path) -> bool:
    return os.path.isdir(path) or bool(remote.entries(path))  # noqa: PTH112


def entries(folder: Path) -> list[str]:
    """The names in a folder, in order."""
    here = os.listdir(folder) if os.path.isdir(folder) else []  # noqa: PTH112, PTH208
    return sorted({*here, *remote.entries(folder)})


def size_of(path: Path) -> int:
    return (remote.find(path) or InputFile(path)).size


def read_small(path: Path) -> bytes:
    """All of an index or a side file."""
    file = InputFile(path)
    limits.HEADER.check(file.size, path)
    return file.read(0, file.size)


def _real(path: Path) -> Path:
    """Path.resolve would raise on a loop of links."""
    return Path(os.path.realpath(path))


def _homes(folder: Path) -> list[Path]:
    """In the hub's cache a snapshot links to its repository's blobs, and those to shared ones."""
    snapshots = (place for place in folder.parents if place.name == "snapshots")
    repositories = [place.parent for place in snapshots if place.parent.name.startswith("models--")]
    return [folder, *(home / "blobs" for at in repositories for home in (at, at.parent))]
