"""The records of the clips that an export is downloading.

If the export is interrupted, the next one learns from here what those clips are, even if the
server has deleted them by then.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from .samples import Sample, to_json


class Journal:
    def __init__(self, export_folder: Path) -> None:
        self._folder = export_folder / ".reelq-journal"

    def groups(self) -> set[int]:
        return {int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()}

    def add(self, group: int, samples: list[Sample]) -> None:
        self._folder.mkdir(exist_ok=True)
        with (self._folder / str(group)).open("ab") as file:
            # The line break comes first, in case an interruption cut the last line short.
            file.writelines(f"\n{to_json(sample.record)}".encode() for sample in samples)

    def lines(self, group: int) -> list[bytes]:
        with suppress(FileNotFoundError):
            return (self._folder / str(group)).read_bytes().splitlines()
        return []

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
