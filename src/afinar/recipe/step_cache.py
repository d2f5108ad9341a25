"""What earlier runs of a recipe did, so that the next one can skip it."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import pydantic

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.side_files import dump_json, parse_json
from afinar.errors import InputError
from afinar.recipe.parsing import Step
from afinar.storage import atomic
from afinar.version import __version__

_Stamps = list[tuple[str, int, int]]
"""Each file's name, size and time of change."""


@dataclass(frozen=True)
class _Entry:
    fingerprint: str
    output: _Stamps
    report: Any


@dataclass(frozen=True)
class _Record:
    format_version: Literal[1]
    steps: dict[str, _Entry]


@dataclass(frozen=True)
class Inputs:
    """What a step reads."""

    models: list[Checkpoint] = field(default_factory=list)
    stored_models: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    lazy_steps: list[str] = field(default_factory=list)
    """Their fingerprints: nothing on the disk shows a change to one."""


def fingerprint(step: Step, inputs: Inputs) -> str:
    """Changes with a step's options, its models and its data.

    Data counts by content. Weights are too large for that, and count by size and time of change.
    """
    facts = [
        [__version__, step.command, step.values, step.saving],
        [[model.provenance, _stamps(model.sources)] for model in inputs.models],
        [_stamps([path, *path.glob("*")]) for path in inputs.stored_models],
        [_digest(file) for file in inputs.files],
        inputs.lazy_steps,
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


class StepCache:
    """A cache: if its file is lost or unreadable, steps simply run again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._steps: dict[str, _Entry] = {}
        with suppress(OSError, InputError, pydantic.ValidationError):
            stored = parse_json(path.read_bytes(), path)
            self._steps = pydantic.TypeAdapter(_Record).validate_python(stored).steps

    def made_output(self, step: Step) -> bool:
        """Whether the step's output is just as a run left it, and so ours to replace."""
        stamps = _output_stamps(step)
        return bool(stamps) and any(entry.output == stamps for entry in self._steps.values())

    def report(self, step: Step, key: str) -> Any:
        """The step's report if it has been done with this fingerprint, else None."""
        entry = self._steps.get(step.name)
        if not entry or entry.fingerprint != key or entry.output != _output_stamps(step):
            return None
        try:
            return pydantic.TypeAdapter(step.kind.report).validate_python(entry.report)
        except pydantic.ValidationError:  # from before the report gained a field
            return None

    def record(self, step: Step, key: str, report: Any) -> None:
        plain = pydantic.TypeAdapter(type(report)).dump_python(report)
        self._steps[step.name] = _Entry(key, _output_stamps(step), plain)
        atomic.write_bytes(self._path, dump_json(asdict(_Record(1, self._steps))))


def _output_stamps(step: Step) -> _Stamps:
    return _stamps(file for path in step.writes for file in _files_of(path))


def _files_of(output: Path) -> list[Path]:
    """In a .gguf file's place there may be its parts, or a file for each of several types."""
    if output.exists() or output.suffix != ".gguf":
        return [output, *output.glob("*")]
    pattern = re.escape(output.stem) + r"(-[A-Z]\w+)?(-\d{5}-of-\d{5})?"
    return [file for file in output.parent.glob("*.gguf") if re.fullmatch(pattern, file.stem)]


def _stamps(paths: Iterable[Path]) -> _Stamps:
    stats = [(path.name, path.stat()) for path in paths if path.is_file()]
    return sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
