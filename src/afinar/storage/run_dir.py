"""Where slow work keeps its progress: beside its output, which is then whole or absent as ever."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_calibration_dir: ContextVar[Path | None] = ContextVar("calibration_dir", default=None)


def run_dir(output: Path, suffix: str = "run") -> Path:
    named = output.resolve() if output.name in ("", "..") else output
    return named.with_name(f"{named.name}.{suffix}")


@contextmanager
def calibrating_for(output: Path) -> Iterator[None]:
    """Calibration is lazy, and knows no output. In this block it keeps its progress beside this
    one, until the block has succeeded."""
    folder = run_dir(output, "afinar-calibration")
    token = _calibration_dir.set(folder)
    try:
        yield
    finally:
        _calibration_dir.reset(token)
    shutil.rmtree(folder, ignore_errors=True)


def calibration_dir() -> Path | None:
    return _calibration_dir.get()
