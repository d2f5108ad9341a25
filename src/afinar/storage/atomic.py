"""Outputs that are whole or absent: claimed, written beside their place, synced, then renamed.

Whatever a run keeps on the way to NAME is in the folder .NAME.afinar-tmp, under a lock. So whoever
gets the lock knows that the rest of that folder is a dead run's.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from afinar.checkpoint.side_files import METRICS, MODEL_CARD, PROVENANCE
from afinar.errors import AfinarError, InputError
from afinar.storage.disk_space import nearest_existing, writing
from afinar.storage.lock import locked
from afinar.storage.model_folders import holds_weights, other_files, side_files
from afinar.storage.swap import Swap

_BESIDE_A_MODEL = (MODEL_CARD, METRICS, PROVENANCE, ".DS_Store")
_SCHEMES = {"hf:", "http:", "https:", "s3:", "gs:"}

_claimed: ContextVar[frozenset[Path]] = ContextVar("claimed", default=frozenset())


def check_local(path: Path) -> None:
    if not _SCHEMES.isdisjoint(path.parts):
        raise InputError(
            f"{path.as_posix().replace(':/', '://', 1)} is an address, and an output is a file or "
            "a folder here. Write one, and upload it to the hub with `afinar push PATH REPO`."
        )


def check_destination(path: Path, inputs: Iterable[Path], *, is_folder: bool, force: bool) -> None:
    """Refuse a destination that cannot be written, or whose replacement would lose something."""
    target = _target(path)  # as `staged` does: absent/../model is the model
    _check_writable(path, target.parent)
    if not target.exists():
        return
    for source in inputs:
        places = (source, *source.absolute().parents, *source.resolve().parents)
        if any(place.exists() and place.samefile(target) for place in places):
            raise InputError(f"The output {path} is, or holds, the input {source}. Choose another.")
    if not (target.is_dir() or target.is_file()):
        raise InputError(f"{path} is a device or a pipe. An output is a file or a folder.")
    if target.is_dir() != is_folder:
        found, needed = ("folder", "file") if target.is_dir() else ("file", "folder")
        raise InputError(f"{path} is a {found}, and the output is a {needed}. Choose another name.")
    if is_folder:
        _check_replaceable(path, target)
    if not force and (not is_folder or any(target.iterdir())):
        raise InputError(f"{path} already exists. Use --force to replace it.")


def check_sidecar(path: Path, output: Path, inputs: Iterable[Path], *, force: bool) -> None:
    """The same for a file that goes with `output`. Only renames arrive whole, so on one disk."""
    check_destination(path, inputs, is_folder=False, force=force)
    here, there = (nearest_existing(place) for place in (path.parent, _target(output).parent))
    if here.stat().st_dev != there.stat().st_dev:
        raise InputError(
            f"{output} is a link to another disk, so {path.name} cannot arrive together with it. "
            f"Name the output by its own path, {_target(output)}."
        )


def _check_replaceable(path: Path, target: Path) -> None:
    if os.path.ismount(target):
        raise InputError(f"{path} is a mount point, which cannot be replaced. Name a folder in it.")
    if target.samefile("."):
        raise InputError(
            f"{path} is the current folder. An output takes a folder's place, which would leave "
            "you in one that is gone. Name a folder in it, or run the command from elsewhere."
        )
    _check_writable(path, target)
    names = sorted(entry.name for entry in target.iterdir())
    ours = {*filter(holds_weights, names), *_BESIDE_A_MODEL, *side_files(target)}
    others = other_files(target, ours)
    if others or (names and not any(map(holds_weights, names))):
        raise InputError(
            f"{path} holds files that are not part of a model ({', '.join((others or names)[:5])}),"
            " so it will not be replaced, even with --force. Choose another output."
        )


def _check_writable(path: Path, parent: Path) -> None:
    place = nearest_existing(parent)
    if not place.is_dir():
        raise InputError(f"Cannot write {path}: {place} is a file.")
    needed = os.W_OK | os.X_OK
    if not os.access(place, needed, effective_ids=os.access in os.supports_effective_ids):
        raise InputError(f"Cannot write {path}: {place} is read-only. Choose another output.")


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Keep other runs from this output, and clear up after one that died. Claims nest.

    Check the destination after claiming it: an older output may have come back.
    """
    work = _work_folder(path)
    if work in _claimed.get():
        yield
        return
    _check_writable(path, work.parent)
    with ExitStack() as stack:
        stack.callback(_remove_empty, work, nearest_existing(work.parent))
        stack.callback(_claimed.reset, _claimed.set(_claimed.get() | {work}))
        with writing(path):
            if _lock(path, stack):
                for dead in sorted(work.glob("swap-*")):
                    _clear_dead(_swap(path, dead))
        yield


def _clear_dead(swap: Swap) -> None:
    with ExitStack() as stack:
        for _, other in swap.others():
            stack.enter_context(claim(other))
        swap.clear()


def _lock(path: Path, stack: ExitStack) -> bool:
    work = _work_folder(path)
    try:
        for _ in range(3):
            # A run that is just ending can remove the folder at any point in this.
            with suppress(FileNotFoundError, FileExistsError):
                work.mkdir(parents=True, exist_ok=True)
                return stack.enter_context(locked(work / "lock"))
    except BlockingIOError:
        raise AfinarError(
            f"Another run is writing {path}. Wait for it to end, or choose another output."
        ) from None
    raise InputError(f"Cannot write {path}: no folder can be made in {work.parent}.")


@contextmanager
def staged(path: Path, *, sync: bool = True, force: bool = True) -> Iterator[Path]:
    """A temporary path that takes the place of `path` if the block succeeds."""
    with staged_together([path], sync=sync, force=force) as [staging]:
        yield staging


@contextmanager
def staged_together(paths: Sequence[Path], *, sync: bool, force: bool) -> Iterator[list[Path]]:
    """The same for an output and the files beside it: all take their places, or none does."""
    output, *others = paths
    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(claim(path))
        stack.enter_context(writing(output))
        swap = _swap(output, _work_folder(output) / f"swap-{secrets.token_hex(4)}")
        stack.callback(swap.clear)
        stagings = [swap.stage(), *(swap.stage(other.name) for other in others)]
        yield stagings
        for entry in swap.folder.rglob("*") if sync else ():
            _sync(entry)
        for path, staging in zip(paths, stagings, strict=True):  # other programs take no lock
            check_destination(path, (), is_folder=staging.is_dir(), force=force)
            with suppress(OSError):  # there is no older one, or the file system has no modes
                shutil.copymode(path, staging)  # what was private stays so
        swap.commit()
        for parent in {swap.target.parent, swap.neighbourhood} if sync else ():
            _sync(parent)


def write_bytes(path: Path, content: bytes) -> None:
    with staged(path) as staging:
        staging.write_bytes(content)


def _target(path: Path) -> Path:
    """Links are followed, so that one to an older output keeps pointing at the new one."""
    check_local(path)
    target = Path(os.path.realpath(path))
    if any(map(os.path.islink, (target, *target.parents))):
        raise InputError(f"Cannot write {path}: its links go round in a loop.")
    return target


def _work_folder(path: Path) -> Path:
    target = _target(path)
    return target.parent / f".{target.name}.afinar-tmp"


def _swap(path: Path, work: Path) -> Swap:
    named = path.resolve() if path.name in ("", "..") else path
    return Swap(work, _target(path), named.parent.resolve())


def _remove_empty(work: Path, existing: Path) -> None:
    """The work folder, and those above it that were made for an output that never came."""
    with suppress(OSError):
        while work != existing:
            work.rmdir()
            work = work.parent


def _sync(path: Path) -> None:
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot open a folder, and some network file systems cannot sync one.
        if not (is_folder and error.errno in (errno.EACCES, errno.EINVAL, errno.ENOTSUP)):
            raise
