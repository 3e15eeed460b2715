"""What each format of export implements."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import TypeVar

from ...spec.job import VIDEO, Failure
from .columns import Columns
from .destination import Destination, Lists
from .options import Options
from .samples import Sample

T = TypeVar("T")
_AT_A_TIME = 256


class Layout(ABC):
    """Stores samples in groups of consecutive row numbers, so that a row keeps its group."""

    rows_per_group = 1000

    def __init__(
        self, destination: Destination, options: Options, lists: Lists, threads: Executor
    ) -> None:
        self._destination, self._options = destination, options
        self._lists, self._threads = lists, threads
        self.warnings: list[str] = []

    @abstractmethod
    def found(self, journaled: Iterable[Sample]) -> Iterator[Sample]:
        """The samples of earlier exports whose clips are intact. Of a row's, the last counts."""

    def refusal(self, sample: Sample) -> Failure | None:
        """Why this dataset cannot hold the sample, if it cannot."""
        return None

    def prepare(self, columns: Columns) -> None:
        """Is called once all records are known, before any is named or written."""
        self._columns = columns

    @abstractmethod
    def path_of(self, sample: Sample, artifact: str, name: str | None) -> str:
        """Where one of the sample's files belongs, without its suffix. `name` is a user's."""

    def release(self, had: Sample, staying: Sample | None) -> dict[str, str]:
        """Free the paths of `had` that `staying`, which is it under its new names, does not keep.

        This happens to all samples before any is written, since another may take those paths.
        Returns the new `places`.
        """
        return had.places

    def discard(self, places: Iterable[str]) -> None:
        """Remove files that no sample needs any more."""
        return None

    def settle(self, sample: Sample) -> Sample:
        """Is called in a thread, as soon as the export has all of the sample's files."""
        return sample

    @abstractmethod
    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        """Make the group list `samples`. Returns the SHA-256 of each of its files, by path."""

    def finish(self) -> dict[str, str]:
        """Write what describes the whole dataset, after its last group. Returns as `write` does."""
        return {}

    def _locate(self, sample: Sample, at_path: bool) -> Sample | None:
        places = {}
        for name, file in sample.files.items():
            candidates = [file.path] * at_path + [sample.staged(file)]
            intact = (each for each in candidates if self._destination.digest(each) == file.sha256)
            if place := next(intact, None):
                places[name] = place
            elif name == VIDEO:
                break
        return sample.found_at(places)

    def _in_threads(self, work: Callable[[Sample], T], samples: Iterable[Sample]) -> Iterator[T]:
        """As the executor's `map`, but without holding all samples in memory."""
        samples = iter(samples)
        while some := [*itertools.islice(samples, _AT_A_TIME)]:
            yield from self._threads.map(work, some)
