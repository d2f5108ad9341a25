"""The record, inside every output, of how it was made."""

import json

from afinar.checkpoint import Checkpoint, Json
from afinar.version import __version__

FORMAT_VERSION = 1
FILE_NAME = "afinar.json"
METADATA_KEY = "afinar.provenance"


def record(model: Checkpoint) -> Json:
    """It holds no time and no absolute path, so that a rerun gives the same bytes."""
    return {"format_version": FORMAT_VERSION, "afinar": __version__, **model.provenance}


def record_text(model: Checkpoint) -> str:
    return json.dumps(record(model), separators=(",", ":"))


def recalled(text: object) -> Json:
    """The provenance of a model that was read with this record in it, or with none."""
    try:
        return {"made": json.loads(text)} if isinstance(text, str | bytes) else {}
    except (ValueError, RecursionError):
        return {}
