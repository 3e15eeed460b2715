"""What a format of export implements. By default, each clip is a file and all share one list."""

from collections.abc import Iterable, Iterator

from ....spec.job import VIDEO, Failure
from ..columns import Columns
from ..destination import Destination, Lists
from ..holdings import Holdings
from ..options import Options
from ..samples import Sample, parse_sample, to_line
from ..scratch import Scratch


class Layout:
    """Stores samples in groups of consecutive row numbers, so that a row keeps its group."""

    rows_per_group = 1000
    records_file = "metadata.jsonl"
    has_loose_files = True
    """Whether the paths in a record are files of the destination, and not members of a shard."""

    def __init__(
        self,
        destination: Destination,
        options: Options,
        lists: Lists,
        holdings: Holdings,
        scratch: Scratch,
    ) -> None:
        self._destination, self._options, self._lists = destination, options, lists
        self._holdings, self._scratch = holdings, scratch

    def listed(self) -> Iterator[Sample]:
        """The samples that the last export has published."""
        return filter(None, map(parse_sample, self._destination.lines(self.records_file)))

    def own_files(self, samples: Iterable[Sample]) -> Iterator[str]:
        """The paths at which the destination may have these samples' files."""
        for sample in samples if self.has_loose_files else ():
            yield from (file.path for file in sample.files.values())

    def refusal(self, sample: Sample) -> Failure | None:
        """Why this dataset cannot hold the sample, if it cannot."""
        return None

    def prepare(self, columns: Columns, samples: Iterable[Sample], names: Iterable[str]) -> None:
        """Settle what depends on all samples. `names` are those that a user's pattern gives."""
        self._columns = columns

    def path_of(self, sample: Sample, artifact: str, suffix: str, name: str | None) -> str:
        """Where one of the sample's files belongs. `name` is from a user's pattern."""
        numbered = f"{sample.number // self.rows_per_group:04d}/{sample.default_name}"
        if artifact == VIDEO:
            return (name or f"clips/{numbered}") + suffix
        return f"artifacts/{numbered}.{artifact}{suffix}"

    def made_from(self, sample: Sample) -> list[str]:
        """The files that are written because of this sample, and that go when none needs them."""
        return []

    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        """Make the group list `samples`. Returns the SHA-256 of each of its files, by path."""
        self._lists[self.records_file].writelines(to_line(sample.record) for sample in samples)
        return dict(file for sample in samples for file in sample.files.values())

    def finish(self) -> dict[str, str]:
        """Write what describes the whole dataset, after its last group. Returns as `write` does."""
        self._lists[self.records_file].flush()  # An empty dataset has the file too.
        return {}

    def tidy(self) -> None:
        """Give up what the published dataset no longer needs, apart from the files above."""
