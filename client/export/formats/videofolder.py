"""Hugging Face's VideoFolder: the clips, and a metadata.jsonl with a line for each.

`datasets` guesses the types of JSON, separately for each split. So a dataset with splits, or one
whose types or splits it would guess wrongly, has a folder for each split with a metadata.parquet
in it. `datasets` then reads only those folders.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from ....spec.errors import InvalidRequest
from ....spec.job import VIDEO
from ....spec.jsontext import brief
from ...installation import require
from ..columns import Columns
from ..samples import FIELDS, SPLITS, Cell, File, Sample, is_attachment, is_camera
from .writer import FormatWriter, Workspace

_ARROW_TYPES = {str: "string", int: "int64", float: "double", bool: "bool"}
_SPLIT_IN_NAME = re.compile(rf"(^|[-._ 0-9/])({'|'.join(SPLITS)})($|[-._ 0-9/])")


class VideoFolder(FormatWriter):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._has_splits = workspace.has_splits

    def prepare(self, columns: Columns, samples: Iterable[Sample], names: Iterable[str]) -> None:
        super().prepare(columns, samples, names)
        self._by_split = self._has_splits or columns.misread_as_json
        for name in filter(_looks_like_a_split, names):
            # Inside a split's folder, only the names of further folders can mislead.
            if _looks_like_a_split(name.rpartition("/")[0]):
                raise InvalidRequest(
                    f"name_pattern: `datasets` would take the folder of {brief(name, 200)} for a "
                    "split, and drop other clips; use --split-column, or put that value after the "
                    "last / of the pattern"
                )
            self._by_split = True
        if self._by_split:
            require("parquet", "This videofolder needs a metadata.parquet, which")
            from .parquet import Tables  # pyarrow is slow to import, and is an extra.

            self._tables = Tables(self._lists)

    def path_of(self, sample: Sample, artifact: str, suffix: str, name: str | None) -> str:
        path = super().path_of(sample, artifact, suffix, name)
        is_among_clips = artifact == VIDEO or is_attachment(artifact) or is_camera(artifact)
        return f"{sample.split}/{path}" if is_among_clips and self._by_split else path

    def derived_files(self, sample: Sample) -> list[str]:
        folder = sample.file_name.partition("/")[0]
        return [f"{folder}/metadata.parquet"] if folder in SPLITS else []

    def write(self, group: int, samples: list[Sample]) -> list[File]:
        if self._by_split:
            by_split: dict[str, list[dict[str, Cell]]] = defaultdict(list)
            for sample in samples:
                split = sample.file_name.partition("/")[0]
                paths = {"file_name": sample.file_name} | sample.camera_paths
                in_split = {name: path.removeprefix(f"{split}/") for name, path in paths.items()}
                by_split[split].append(sample.record() | in_split)
            for split, records in by_split.items():
                self._tables.append(f"{split}/metadata.parquet", records, self._arrow_types())
        return super().write(group, samples)

    def finish(self) -> list[File]:
        if self._by_split:
            self._tables.close()
        return super().finish()

    def _arrow_types(self) -> dict[str, str]:
        types = FIELDS | self._columns.types
        if self._has_splits:
            types["split"] = str
        return {name: _ARROW_TYPES[kind] for name, kind in types.items()}


def _looks_like_a_split(name: str) -> bool:
    """Whether `datasets` would make a split of the files with this name, and drop all others."""
    return bool(_SPLIT_IN_NAME.search(name))
