"""What each format of export implements."""

from pathlib import Path
from typing import Protocol

from .samples import Sample


class Layout(Protocol):
    """Stores samples in groups of consecutive row numbers, so that a row never moves."""

    rows_per_group: int

    def prefix(self, group: int) -> str:
        """What goes before a clip's name in its record's `file_name`."""

    def download_folder(self, group: int) -> Path:
        """Where the group's new clips are put before `write` is called."""

    def groups_on_disk(self) -> set[int]: ...

    def read(self, group: int) -> list[Sample]:
        """The samples that the last export wrote and whose clips are still intact."""

    def write(self, group: int, samples: list[Sample], obsolete: list[Sample]) -> dict[str, str]:
        """Make the group list `samples`, and delete the clips of `obsolete`.

        Each sample's clip is either in the group already or in its download folder. Returns the
        SHA-256 of each of the group's files, by its path in the export.
        """
