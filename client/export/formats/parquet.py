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
        # Given Python's values, Arrow would import pandas, which takes 45 MB.
        lines = b"".join(map(to_line, rows))
        table = pyarrow.json.read_json(
            pyarrow.BufferReader(lines),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
            pyarrow.json.ParseOptions(explicit_schema=pyarrow.schema(types)),
            memory_pool=pyarrow.system_memory_pool(),
        )
        if name not in self._writers:
            writer = pyarrow.parquet.ParquetWriter(
                self._lists[name],
                table.schema.with_metadata(metadata or {}),
                write_statistics=False,
                memory_pool=pyarrow.system_memory_pool(),
            )
            self._writers[name] = writer
            self._lists.before_closing(writer.close)
        self._writers[name].write_table(table)

    def close(self) -> list[str]:
        """Finish the tables, and return their names."""
        for writer in self._writers.values():
            writer.close()
        return list(self._writers)
