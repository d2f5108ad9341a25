"""Outputs that are whole or absent: written beside their destination, synced, then renamed."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from afinar.errors import AfinarError, InputError
from afinar.formats import folder


def check_destination(path: Path, inputs: Iterable[Path], *, is_folder: bool, force: bool) -> None:
    """Refuse a destination whose replacement would lose something."""
    target = path.resolve()  # as `staged` does: absent/../model is the model
    if not target.exists():
        if blocker := next((parent for parent in path.parents if parent.is_file()), None):
            raise InputError(f"Cannot write {path}: {blocker} is a file.")
        return
    for source in inputs:
        places = (source, *source.absolute().parents, *source.resolve().parents)
        if any(place.exists() and place.samefile(target) for place in places):
            raise InputError(f"The output {path} is, or holds, the input {source}. Choose another.")
    if target.is_dir() != is_folder:
        found, needed = ("folder", "file") if target.is_dir() else ("file", "folder")
        raise InputError(f"{path} is a {found}, and the output is a {needed}. Choose another name.")
    if is_folder:
        entries = sorted(target.iterdir())
        if not entries:
            return
        others = [e.name for e in entries if e.is_dir() or not folder.belongs_to_model(e.name)]
        if others or not any(folder.holds_weights(entry.name) for entry in entries):
            listed = ", ".join((others or [entry.name for entry in entries])[:5])
            raise InputError(
                f"{path} holds files that are not part of a model ({listed}), so it will not be "
                "replaced, even with --force. Choose another output."
            )
    if not force:
        raise InputError(f"{path} already exists. Use --force to replace it.")


@contextmanager
def staged(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """A temporary path that takes the place of `path` if the block succeeds."""
    target = path.resolve()  # a link keeps pointing at the new output
    staging = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield staging
        if sync:
            for entry in (*staging.rglob("*"), staging):
                _sync(entry)
        _swap(staging, target)
        if sync:
            _sync(target.parent)
    except OSError as error:
        raise AfinarError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        _remove(staging)


def write_bytes(path: Path, content: bytes) -> None:
    with staged(path) as staging:
        staging.write_bytes(content)


def _swap(staging: Path, target: Path) -> None:
    if not target.is_dir():
        staging.replace(target)
        return
    # A rename cannot replace a folder that has files, so the old one steps aside first.
    previous = staging.with_suffix(".previous")
    try:
        target.rename(previous)
        staging.rename(target)
    finally:
        if not target.exists():
            previous.rename(target)
        _remove(previous)


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()
