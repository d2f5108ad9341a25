"""The record, inside every output, of how it was made."""

import json
from collections.abc import Iterator
from typing import Any

from afinar import limits
from afinar.checkpoint import Checkpoint, Json
from afinar.checkpoint.side_files import PROVENANCE
from afinar.errors import InputError
from afinar.version import __version__

FORMAT_VERSION = 1
METADATA_KEY = "afinar.provenance"

_MOST_RECORDS = 100


def record(model: Checkpoint) -> Json:
    """It holds no time and no absolute path, so that a rerun gives the same bytes."""
    return {"format_version": FORMAT_VERSION, "afinar": __version__, **model.provenance}


def record_text(model: Checkpoint) -> str:
    return json.dumps(record(model), separators=(",", ":"))


def recalled(text: object) -> Json:
    """The provenance of a model that was read with this record in it, or with none.

    A damaged record is only history lost, and no reason to refuse the weights.
    """
    try:
        return parsed(text) if text and isinstance(text, str | bytes) else {}
    except InputError:
        return {}


def parsed(text: str | bytes) -> Json:
    """As `recalled`, for a record that is needed."""
    from afinar.checkpoint import schemas  # pydantic is slow to import

    try:
        document = _recent(json.loads(text), limits.NESTING.most)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{PROVENANCE} is not valid JSON: {error}.") from None
    schemas.check(PROVENANCE, document)
    _forget_oldest(document)
    return {"made": document}


def _forget_oldest(record: Json) -> None:
    """Merging merges doubles the history each time, and would soon make it too large to read."""
    holders, count = list(_holders(record)), 0
    while holders and (count := count + len(holders)) <= _MOST_RECORDS:
        holders = [earlier for holder in holders for earlier in _holders(holder["made"])]
    for holder in holders:
        del holder["made"]


def _holders(origin: Json) -> Iterator[Json]:
    """The inputs that were read with a record of their own."""
    if origin.get("made"):
        yield origin
    for earlier in origin.get("inputs", ()):
        yield from _holders(earlier)


def _recent(node: Any, levels: int) -> Any:
    """Each output holds its inputs' records, so the oldest are dropped to bound the depth."""
    if isinstance(node, dict):
        return {key: _recent(value, levels - 1) for key, value in node.items()} if levels else {}
    if isinstance(node, list):
        return [_recent(value, levels - 1) for value in node] if levels else []
    return node
