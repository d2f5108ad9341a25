"""Writing records as CSV or JSON Lines."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from afinar.errors import OptionError
from afinar.storage import atomic

Records = Iterable[Mapping[str, Any]]

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the last four are full-width
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)


def check_suffix(output: Path) -> None:
    if output.suffix.lower() not in WRITERS:
        raise OptionError({"output": f"should end in {' or '.join(WRITERS)}."})


def write_records(
    path: Path, names: Sequence[str], records: Records, *, sync: bool, force: bool
) -> None:
    """The format is that of the suffix, which is one of `WRITERS`."""
    with (
        atomic.staged(path, sync=sync, force=force) as staging,
        staging.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        WRITERS[path.suffix.lower()](file, names, records)


def _write_json_lines(file: IO[str], names: Sequence[str], records: Records) -> None:
    file.writelines(_json({n: each[n] for n in names if n in each}) + "\n" for each in records)


def _write_csv(file: IO[str], names: Sequence[str], records: Records) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(record.get(name)) for name in names] for record in records)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does. An apostrophe keeps it text."""
    if value is None or isinstance(value, int | float):
        return value
    text = _json(value) if isinstance(value, list | dict) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


WRITERS: dict[str, Callable[[IO[str], Sequence[str], Records], None]] = {
    ".csv": _write_csv,
    ".jsonl": _write_json_lines,
}
