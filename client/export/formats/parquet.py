"""Writes an export's Parquet tables, some rows at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow
import pyarrow.json
import pyarrow.parquet

from ..destination import Lists
from ..samples import to_line


class Tables:
    """The Parquet files among an export's lists."""

    def __init__(self, lists: Lists) -> None:
        self._lists = lists
        self._writers: dict[str, Any] = {}

    def append(
        self,
        name: str,
        rows: Sequence[Mapping[str, Any]],
        types: Mapping[str, Any],
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Add a row group. `types` has Arrow's type for each column that is text or may be null."""
        self.append_pieces(name, [table_of(rows, types).replace_schema_metadata(metadata)])

    def append_pieces(self, name: str, pieces: Sequence[pyarrow.Table]) -> None:
        """Add these tables as one row group, with the types of the file's first."""
        if name not in self._writers:
            writer = pyarrow.parquet.ParquetWriter(
                self._lists[name],
                pieces[0].schema,
                write_statistics=False,
                memory_pool=pyarrow.system_memory_pool(),
            )
            self._writers[name] = writer
            self._lists.before_closing(writer.close)
        schema = self._writers[name].schema
        alike = [
            piece if piece.schema == schema else piece.select(schema.names).cast(schema)
            for piece in pieces
        ]
        self._writers[name].write_table(pyarrow.concat_tables(alike))

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()


def table_of(rows: Sequence[Mapping[str, Any]], types: Mapping[str, Any]) -> pyarrow.Table:
    # Given Python's values, Arrow would import pandas, which takes 45 MB.
    lines = b"".join(map(to_line, rows))
    return pyarrow.json.read_json(
        pyarrow.BufferReader(lines),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
        pyarrow.json.ParseOptions(explicit_schema=pyarrow.schema(types)),
        memory_pool=pyarrow.system_memory_pool(),
    )
