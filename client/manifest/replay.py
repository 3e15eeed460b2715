"""Lets an iterable of rows be read again, although it may be a generator."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .records import Record


class Replay:
    """Each call yields the same records. The first one copies them to a temporary file."""

    def __init__(self, source: Iterable[Mapping[str, Any]]) -> None:
        self._source = iter(source)
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        self._count = 0
        self._unpicklable: dict[int, dict[str, Any]] = {}

    def __call__(self) -> Iterator[Record]:
        self._file.seek(0)
        for number in range(1, self._count + 1):
            yield Record(f"row {number}", self._unpicklable.get(number) or pickle.load(self._file))
        for cells in map(dict, self._source):
            self._count += 1
            try:
                self._file.write(pickle.dumps(cells))
            except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
                self._unpicklable[self._count] = cells
            yield Record(f"row {self._count}", cells)

    def close(self) -> None:
        self._file.close()
