"""What each format of export implements."""

from pathlib import Path
from typing import Protocol

from ...spec.batch import BatchRow
from ...spec.job import Failure
from .samples import Sample


class Layout(Protocol):
    """Stores samples in groups of consecutive row numbers, so that a row never moves."""

    rows_per_group: int

    def path_of(self, row: BatchRow) -> str:
        """The `file_name` of the row's record, without its suffix."""

    def refusal(self, sample: Sample) -> Failure | None:
        """Why this dataset cannot hold the sample, if it cannot."""
        return None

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

    def finish(self) -> dict[str, str]:
        """Write what describes the whole dataset, after its last group. Returns as `write` does."""
        return {}
