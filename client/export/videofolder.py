"""Hugging Face's VideoFolder: the clips, and a metadata.jsonl with a line for each."""

from collections import defaultdict
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from pathlib import Path

from ...spec.batch import BatchRow
from .files import replacing
from .layout import Layout
from .samples import Sample, intact, key_of, parse_sample, to_json


class VideoFolder(Layout):
    rows_per_group = 1000
    records_file = "metadata.jsonl"

    def __init__(self, folder: Path, threads: Executor, stack: ExitStack) -> None:
        """The new metadata.jsonl replaces the old one when `stack` closes without an error."""
        self._folder, self._threads = folder, threads
        self._path = folder / self.records_file
        self._offsets = self._index_old_lines()
        self._metadata = stack.enter_context(replacing(self._path))

    def prefix(self, group: int) -> str:
        return f"clips/{group:04d}/"

    def path_of(self, row: BatchRow) -> str:
        return self.prefix(row.number // self.rows_per_group) + key_of(row)

    def download_folder(self, group: int) -> Path:
        return self._folder / self.prefix(group)

    def groups_on_disk(self) -> set[int]:
        return set(self._offsets)

    def read(self, group: int) -> list[Sample]:
        return intact(self._lines(group), self.download_folder(group), self._threads)

    def write(self, group: int, samples: list[Sample], obsolete: list[Sample]) -> dict[str, str]:
        clips = self.download_folder(group)
        for path in [*clips.glob(".*.part"), *(clips / sample.file_name for sample in obsolete)]:
            path.unlink(missing_ok=True)
        self._metadata.writelines(f"{to_json(sample.record)}\n".encode() for sample in samples)
        return {sample.path: sample.sha256 for sample in samples}

    def _lines(self, group: int) -> list[bytes]:
        """The group's records, as the last export wrote them."""
        if group not in self._offsets:
            return []
        lines = []
        with self._path.open("rb") as file:
            for offset in self._offsets[group]:
                file.seek(offset)
                lines.append(file.readline())
        return lines

    def _index_old_lines(self) -> dict[int, list[int]]:
        """Where each group's lines start in metadata.jsonl, which may not fit in memory."""
        offsets, offset = defaultdict(list), 0
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                if sample := parse_sample(line):
                    offsets[sample.number // self.rows_per_group].append(offset)
                offset += len(line)
        return offsets
