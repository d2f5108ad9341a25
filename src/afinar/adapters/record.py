"""What an adapter's afinar.json holds that folding needs, and PEFT's config has no place for."""

from dataclasses import dataclass

from afinar.checkpoint import Checkpoint, Json
from afinar.errors import InputError

_VERSION = 1


@dataclass(frozen=True)
class Record:
    """An adapter that another tool wrote has none of these."""

    labels: list[str]
    """A classifier's, in the order of its outputs."""
    quantized_base: Json
    """For QLoRA, the `scheme` that its base was held in, and the names of those `tensors`."""
    base_path: str
    """The way from the adapter's folder to a local base."""


def read_record(adapter: Checkpoint) -> Record:
    """The types were checked when the file was read."""
    made = adapter.provenance.get("made", {})
    if (version := made.get("format_version", _VERSION)) != _VERSION:
        raise InputError(
            f"{adapter.name}'s afinar.json is of version {version}, which needs a later afinar."
        )
    return Record(
        made.get("labels") or [], made.get("quantized_base") or {}, made.get("base_path") or ""
    )
