"""The answers of an unfinished job, so that a killed one goes on where it stopped.

It is JSON Lines. The first line has the format's version and the job's settings, and each other
line is one answer with its row's number. Only each line's offset stays in memory.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import pydantic

from afinar.checkpoint import Json
from afinar.errors import InputError, refuse_any
from afinar.generation.text import Completion
from afinar.storage.disk_space import writing
from afinar.storage.run_dir import run_dir

FORMAT_VERSION = 1

_START_AGAIN = "Give the same rows and options, or start again with --force."


@dataclass(frozen=True)
class _Line(Completion):
    row: int


_LINE = pydantic.TypeAdapter(_Line)


def journal_path(output: Path) -> Path:
    return run_dir(output) / "answers.jsonl"


class Journal:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self.offsets: dict[int, int] = {}
        """Of each row's line."""

    def add(self, row: int, answer: Completion) -> None:
        self.offsets[row] = self._append({"row": row, **asdict(answer)})

    def __getitem__(self, row: int) -> Completion:
        self._file.seek(self.offsets[row])
        line = _LINE.validate_json(self._file.readline())
        return Completion(line.text, line.tokens, line.finished)

    def _append(self, record: Json) -> int:
        with writing(self._path):
            offset = self._file.seek(0, 2)
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()
        return offset

    def _read(self, settings: Json, force: bool) -> None:
        """Whatever follows the last whole line is dropped, and so is answered again."""
        self._file.seek(0)
        heading, end = self._file.readline(), 0
        if heading.endswith(b"\n") and not (changes := self._changes(heading, settings)):
            end = len(heading)
            with suppress(pydantic.ValidationError):
                for line in iter(self._file.readline, b""):
                    if line.endswith(b"\n"):
                        self.offsets[_LINE.validate_json(line).row] = end
                        end += len(line)
        elif heading.endswith(b"\n") and not force:
            refuse_any(
                changes, f"{self._path} is from an unfinished job that differs", _START_AGAIN
            )
        self._file.truncate(end)
        if not end:
            self._append({"format_version": FORMAT_VERSION, "settings": settings})

    def _changes(self, heading: bytes, settings: Json) -> list[str]:
        try:
            stored = json.loads(heading)
            version, old = stored["format_version"], dict(stored["settings"])
        except (ValueError, TypeError, KeyError, RecursionError):
            return ["its first line is damaged"]
        if version != FORMAT_VERSION:
            return [f"it is of version {version}, perhaps from a newer afinar"]
        new = json.loads(json.dumps(settings))
        return [
            f"{key}: {old[key]} against {new.get(key)}" for key in old if old[key] != new.get(key)
        ]


@contextmanager
def journal_of(output: Path, settings: Json, force: bool) -> Iterator[Journal]:
    """It is removed if the block ends well, or before any answer."""
    path = journal_path(output)
    if path.parent.is_file():
        raise InputError(f"The job needs the folder {path.parent}, which is a file.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    with file:
        journal, is_over = Journal(path, file), False
        journal._read(settings, force)
        try:
            yield journal
            is_over = True
        finally:
            if is_over or not journal.offsets:
                file.close()
                path.unlink()
                with suppress(OSError):
                    path.parent.rmdir()
