"""What earlier runs of a recipe did, so that the next one can skip it."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from afinar.checkpoint import Checkpoint, Json
from afinar.checkpoint.side_files import dump_json, parse_json
from afinar.errors import InputError
from afinar.formats import atomic
from afinar.recipe.parsing import Step
from afinar.version import __version__

_FORMAT_VERSION = 1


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


class Ledger:
    """A cache: if its file is lost or unreadable, steps simply run again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._steps: Json = {}
        with suppress(OSError, InputError):
            stored = parse_json(path.read_bytes(), path)
            if stored.get("format_version") == _FORMAT_VERSION:
                self._steps = stored["steps"]

    def made_output(self, step: Step) -> bool:
        """Whether the step's output is just as a run left it, and so ours to replace."""
        stamps = _output_stamps(step)
        return any(entry["output"] == stamps for entry in self._steps.values())

    def report(self, step: Step, key: str) -> Any:
        """The step's report if it has been done with this fingerprint, else None."""
        entry = self._steps.get(step.name)
        if not entry or entry["fingerprint"] != key or entry["output"] != _output_stamps(step):
            return None
        try:
            return pydantic.TypeAdapter(step.kind.report).validate_python(entry["report"])
        except pydantic.ValidationError:  # from before the report gained a field
            return None

    def record(self, step: Step, key: str, report: Any) -> None:
        self._steps[step.name] = {
            "fingerprint": key,
            "output": _output_stamps(step),
            "report": pydantic.TypeAdapter(type(report)).dump_python(report),
        }
        content = dump_json({"format_version": _FORMAT_VERSION, "steps": self._steps})
        atomic.write_bytes(self._path, content)


def _output_stamps(step: Step) -> list[list[str | int]]:
    made = filter(None, (step.output, step.page))
    return _stamps(file for path in made for file in (path, *path.glob("*")))


def _stamps(paths: Iterable[Path]) -> list[list[str | int]]:
    stats = [(path.name, path.stat()) for path in paths if path.is_file()]
    return sorted([name, stat.st_size, stat.st_mtime_ns] for name, stat in stats)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
