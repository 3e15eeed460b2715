"""The base of each format's writer. By default, each clip is a file and all share one list."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ....spec.job import VIDEO, Failure
from ..columns import Columns
from ..destination import Destination, Lists
from ..holdings import Holdings
from ..samples import File, Sample, is_attachment, is_camera, label_of, parse_sample, to_line
from ..scratch import Scratch


@dataclass(frozen=True)
class Workspace:
    """What a writer works with during one export."""

    destination: Destination
    lists: Lists
    holdings: Holdings
    scratch: Scratch
    records_file: str
    shard_size: int
    has_splits: bool


class FormatWriter:
    """Names a format's files and writes its lists.

    It gets the samples in groups of consecutive row numbers, so a row always stays in its group.
    """

    rows_per_group = 1000
    has_loose_files = True
    """Whether the paths in a record are files of the destination, and not members of a shard."""

    def __init__(self, workspace: Workspace) -> None:
        self._destination = workspace.destination
        self._lists = workspace.lists
        self._holdings = workspace.holdings
        self._scratch = workspace.scratch
        self._records_file = workspace.records_file

    def listed(self) -> Iterator[Sample]:
        """Yield the samples that the last export has published."""
        for line in self._destination.lines(self._records_file):
            if sample := parse_sample(line):
                yield sample

    def loose_files(self, sample: Sample) -> list[File]:
        """Return those of a sample's files that are files of the destination."""
        return list(sample.files.values()) if self.has_loose_files else []

    def refusal(self, sample: Sample) -> Failure | None:
        """Return why this dataset cannot hold the sample, if it cannot."""
        return None

    def prepare(self, columns: Columns, samples: Iterable[Sample], names: Iterable[str]) -> None:
        """Settle what depends on all samples. `names` are those that a user's pattern gives."""
        self._columns = columns

    def path_of(self, sample: Sample, artifact: str, suffix: str, name: str | None) -> str:
        """Return where one of the sample's files belongs. `name` is from a user's pattern."""
        numbered = f"{self.group_of(sample.row_number):04d}/{sample.default_name}"
        stem = name or f"clips/{numbered}"
        if artifact == VIDEO:
            return stem + suffix
        if is_attachment(artifact) or is_camera(artifact):
            return f"{stem}.{label_of(artifact)}{suffix}"
        return f"artifacts/{numbered}.{artifact}{suffix}"

    def group_of(self, row_number: int) -> int:
        return row_number // self.rows_per_group

    def derived_files(self, sample: Sample) -> list[str]:
        """Return the files that are written because of this sample, and go when none needs them."""
        return []

    def write(self, group: int, samples: list[Sample]) -> list[File]:
        """Write a group's samples, and return the files that `SHA256SUMS` lists for it."""
        lines = (to_line(sample.record()) for sample in samples)
        self._lists[self._records_file].writelines(lines)
        return [file for sample in samples for file in sample.files.values()]

    def finish(self) -> list[File]:
        """Write what describes the whole dataset, and return further files for `SHA256SUMS`."""
        self._lists[self._records_file].flush()  # An empty dataset has the file too.
        return []

    def clean_up(self) -> None:
        """Remove the format's own files that the published dataset no longer needs."""
