"""Reads and changes an episode's table of steps, a piece at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import pyarrow as arrow
import pyarrow.parquet as parquet


def pieces_of(source: Path | IO[bytes], rows: int) -> Iterator[arrow.Table]:
    """Yield a table in pieces of at most so many rows."""
    with parquet.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False) as file:
        for batch in file.iter_batches(rows, use_threads=False):
            yield arrow.Table.from_batches([batch])


def with_column(table: arrow.Table, name: str, values: Sequence[object]) -> arrow.Table:
    """Return the table with other values in a column, which keeps its place and its type."""
    field = table.schema.field(name)
    return table.set_column(table.column_names.index(name), field, arrow.array(values, field.type))
