"""Hugging Face's VideoFolder: the clips, and a metadata.jsonl with a line for each.

`datasets` guesses the types of JSON, separately for each split. So a dataset with splits, or one
whose types it would guess wrongly, has a folder for each split with a metadata.parquet in it.
`datasets` then reads only those folders.
"""

from collections import defaultdict
from typing import Any

from ...spec.job import VIDEO
from ...spec.jsontext import brief
from ..installation import require
from .columns import Columns
from .loose_clips import LooseClips
from .names import looks_like_a_split
from .samples import FIELDS, Sample
from .splits import SPLITS, TRAIN

_ARROW_TYPES = {str: "string", int: "int64", float: "double", bool: "bool"}


class VideoFolder(LooseClips):
    def prepare(self, columns: Columns) -> None:
        super().prepare(columns)
        self._by_split = self._options.has_splits or columns.misread_as_json
        if self._by_split:
            cause = "splits" if self._options.has_splits else "types that JSON would not keep"
            require("parquet", f"A videofolder with {cause} has a metadata.parquet, which")
        self._tables: dict[str, Any] = {}

    def path_of(self, sample: Sample, artifact: str, name: str | None) -> str:
        path = super().path_of(sample, artifact, name)
        if artifact == VIDEO and self._by_split:
            return f"{sample.record.get('split', TRAIN)}/{path}"
        return path

    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        records = defaultdict(list)
        for sample in samples:
            split, _, path = sample.path.partition("/") if self._by_split else ("", "", sample.path)
            if self._by_split:
                records[split].append(sample.record | {"file_name": path})
            # Inside a split's folder, only the names of further folders can mislead.
            doubtful = path.rpartition("/")[0] if self._by_split else path
            if looks_like_a_split(doubtful) and not self.warnings:
                self.warnings.append(
                    f"`datasets` takes a name such as {brief(path, 200)} for a split's, and will "
                    "not load this folder correctly"
                )
        for split, some in records.items():
            self._add_to_table(split, some)
        return super().write(group, samples)

    def finish(self) -> dict[str, str]:
        for table in self._tables.values():
            table.close()
        for split in self._earlier_splits.intersection(SPLITS) - self._tables.keys():
            self._destination.delete(f"{split}/metadata.parquet")
        return super().finish()

    def _add_to_table(self, split: str, records: list[dict[str, Any]]) -> None:
        import pyarrow  # It is slow to import, and most exports do without it.
        import pyarrow.parquet

        if split not in self._tables:
            types = {name: type(value) for name, value in FIELDS.items()} | self._columns.types
            types |= {"split": str} if self._options.has_splits else {}
            schema = pyarrow.schema({name: _ARROW_TYPES[kind] for name, kind in types.items()})
            file = self._lists[f"{split}/metadata.parquet"]
            self._tables[split] = pyarrow.parquet.ParquetWriter(file, schema)
            self._lists.close_first(self._tables[split].close)
        table = self._tables[split]
        table.write_table(pyarrow.Table.from_pylist(records, table.schema))
