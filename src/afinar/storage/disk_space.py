"""Room on the disk: asking for it before the work, and saying so when it runs out."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from afinar.errors import AfinarError

_ELSEWHERE = "Free some space, or choose another output."
_OTHER_TMPDIR = "Set TMPDIR to a folder with more room."


def check_disk_space(path: Path, size: int, purpose: str = "") -> None:
    """An older output is no help: it stays until the new one is whole."""
    _check(nearest_existing(path.resolve().parent), size, f"{path}{purpose}", _ELSEWHERE)


def check_temporary_space(size: int, what: str) -> None:
    _check(Path(tempfile.gettempdir()), size, what, _OTHER_TMPDIR)


def _check(place: Path, size: int, what: str, remedy: str) -> None:
    usage = shutil.disk_usage(place)
    if usage.total and usage.free < size:  # a mounted bucket may report no size at all
        raise AfinarError(
            f"There is no room for {what}: it needs {size / 1e6:,.1f} MB, and {place} has "
            f"{usage.free / 1e6:,.1f} MB free. {remedy}"
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system's own error would name a temporary file, or none."""
    try:
        yield
    except OSError as error:
        remedy = f" {_ELSEWHERE}" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise AfinarError(f"Cannot write {path}: {error.strerror or error}.{remedy}") from None


@contextmanager
def keeping(what: str) -> Iterator[None]:
    """As `writing`, for a temporary file with no name."""
    try:
        yield
    except OSError as error:
        raise AfinarError(
            f"Cannot keep {what} in {tempfile.gettempdir()}: {error.strerror}. {_OTHER_TMPDIR}"
        ) from None


def nearest_existing(path: Path) -> Path:
    """Path.exists would raise inside a folder that may not be entered."""
    return next(filter(os.path.exists, (path, *path.parents)), path)
