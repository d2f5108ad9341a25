"""What the reader of each format gives: named values, and where they stand."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Record(NamedTuple):
    place: str
    """Such as "line 7"."""
    values: Mapping[str, Any]
    problem: str = ""
    """Why it could not be read, if it could not."""
