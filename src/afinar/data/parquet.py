"""Records from Parquet files, of which only the columns in use are read."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from afinar.data import tables
from afinar.data.in_memory import from_arrow
from afinar.data.layouts import Columns
from afinar.data.records import Record, Records, reading_with

_BATCH_ROWS = 256


def open_parquet(path: Path, columns: Columns) -> Records:
    return Records(lambda: _records(path, columns))


def _records(path: Path, columns: Columns) -> Iterator[Record]:
    with (
        reading_with("pyarrow.parquet", path, "Parquet") as parquet,
        parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file,
    ):
        names = file.schema_arrow.names
        used = tables.used_names(tables.Line("its columns", names), columns, path)
        wanted = names if columns.are_written_again else used
        batches = file.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False)
        values = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(values, 1):
            yield Record(f"row {number}", dict.fromkeys(names) | from_arrow(row))
