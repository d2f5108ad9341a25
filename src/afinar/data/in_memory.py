"""Records from a table in memory: a list of dicts, or a table of pandas, Arrow or datasets.

None of those libraries is imported: whoever has such a table has imported its library.
"""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from afinar.data.records import Record, Records

_BATCH_ROWS = 256


def is_table(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    kinds = [("pandas", "DataFrame"), ("pyarrow", "Table"), ("datasets", "Dataset")]
    return any(_is_a(value, *kind) for kind in kinds)


def open_table(table: Any) -> Records:
    def records() -> Iterator[Record]:
        for number, row in enumerate(_rows(table), 1):
            if isinstance(row, Mapping):
                yield Record(f"row {number}", {str(name): row[name] for name in row})
            else:
                yield Record(f"row {number}", {}, f"it is a {type(row).__name__}, not a dict")

    return Records(records)


def from_arrow(row: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives every object in a column the keys that any of them has, as nulls."""
    return {name: _plain(value, drops_nulls=True) for name, value in row.items()}


def _rows(table: Any) -> Iterable[Any]:
    if _is_a(table, "pyarrow", "Table"):
        batches = (batch.to_pylist() for batch in table.to_batches(_BATCH_ROWS))
        return map(from_arrow, itertools.chain.from_iterable(batches))
    if _is_a(table, "datasets", "Dataset"):
        return map(from_arrow, table.with_format(None))
    if _is_a(table, "pandas", "DataFrame"):
        cells = table.astype(object).where(table.notna(), None).itertuples(index=False, name=None)
        return (_plain(dict(zip(table.columns, row, strict=True))) for row in cells)
    return map(_plain, table)


def _plain(value: Any, drops_nulls: bool = False) -> Any:
    """With no NumPy in it. An array in a cell is how pandas holds a list of Arrow's."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), drops_nulls=True)
    if isinstance(value, Mapping):
        kept = {key: each for key, each in value.items() if not (drops_nulls and each is None)}
        return {key: _plain(each, drops_nulls) for key, each in kept.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, drops_nulls) for each in value]
    return None if isinstance(value, float) and value != value else value


def _is_a(value: Any, library: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), name, ()))
