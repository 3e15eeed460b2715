"""The records of the clips that an export is downloading or moving.

If the export is interrupted, the next one learns from here what those clips are, even if the
server has deleted them by then.
"""

from collections.abc import Iterator

from .destination import Destination
from .samples import Sample, parse_sample, to_line

_FOLDER = ".reelq-journal"


class Journal:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._pages = destination.names(_FOLDER)

    def samples(self) -> Iterator[Sample]:
        """Oldest first."""
        lines = (line for page in self._pages for line in self._destination.lines(page))
        return filter(None, map(parse_sample, lines))

    def add(self, samples: list[Sample]) -> None:
        self._pages.append(page := f"{_FOLDER}/page-{len(self._pages):09d}")
        self._destination.write(page, b"".join(to_line(sample.record) for sample in samples))

    def clear(self) -> None:
        # Newest first, so that the pages of an interrupted clearing are still numbered from 0.
        for page in reversed(self._pages):
            self._destination.delete(page)
