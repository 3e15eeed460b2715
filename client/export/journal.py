"""The records of the clips that an export is adding, moving or removing.

If the export is interrupted, the next one learns from here what those clips are, even if the
server has deleted them by then.
"""

import itertools
from collections.abc import Iterable, Iterator

from .destination import Destination
from .samples import Sample, parse_sample, to_line

_FOLDER = ".reelq-journal"
_RECORDS_A_PAGE = 1000


class Journal:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._pages = destination.names(_FOLDER)

    def earlier(self) -> Iterator[Sample]:
        """The records that the dataset's lists had before, oldest first."""
        return self._read("earlier")

    def later(self) -> Iterator[Sample]:
        """The records that they were about to get, oldest first."""
        return self._read("page")

    def add_earlier(self, samples: Iterable[Sample]) -> None:
        self._write("earlier", samples)

    def add_later(self, samples: Iterable[Sample]) -> None:
        self._write("page", samples)

    def clear(self) -> None:
        # Oldest first, so that an interrupted clearing leaves no old record on top of a newer one.
        for page in sorted(self._pages):
            self._destination.delete(page)

    def _read(self, kind: str) -> Iterator[Sample]:
        pages = [page for page in self._pages if page.startswith(f"{_FOLDER}/{kind}-")]
        lines = (line for page in pages for line in self._destination.lines(page))
        return filter(None, map(parse_sample, lines))

    def _write(self, kind: str, samples: Iterable[Sample]) -> None:
        samples = iter(samples)
        while some := [*itertools.islice(samples, _RECORDS_A_PAGE)]:
            numbers = [int(page[-9:]) for page in self._pages if page[-9:].isdigit()]
            page = f"{_FOLDER}/{kind}-{max(numbers, default=-1) + 1:09d}"
            self._destination.write(page, b"".join(to_line(sample.record) for sample in some))
            self._pages.append(page)
