"""A manifest: every row read and checked once, before any is sent."""

import itertools
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from ...spec.errors import InvalidRequest, ReelqError
from ...spec.jsontext import brief
from .readers import read_records
from .records import Record, Unreadable
from .rows import RowMaker
from .spool import Spool

_MAX_WARNINGS = 50


class BadRows(InvalidRequest):
    """Some rows cannot run, so nothing was queued. `Manifest.problems` lists them all."""

    code = "bad_rows"


class Manifest:
    """The rows of a file, of a folder of JSON files, or of an iterable of dicts.

    `defaults` are request fields for the rows that leave them out. A bad row is noted, for
    `problems` to list; only a source that cannot be read at all raises.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
        *,
        num_outputs: int = 1,
        encoding: str | None = None,
        sheet: str | None = None,
        on_progress: Callable[[int], None] | None = None,
        **defaults: Any,
    ) -> None:
        self.warnings: list[str] = []
        if isinstance(source, str | os.PathLike):
            path = Path(source)
            folder = path if path.is_dir() else path.parent
            records = read_records(path, encoding and _known(encoding), sheet, self._warn)
        else:
            folder = Path()
            records = (Record(f"row {n}", dict(cells)) for n, cells in enumerate(source, 1))
        maker = RowMaker(folder, defaults, num_outputs, self._warn)
        # These three are for `submission` too.
        self._spool, self._shared, self._destination = Spool(), maker.shared, maker.destination
        try:
            self._load(records, maker, on_progress)
        except sqlite3.OperationalError as error:
            message = f"Cannot keep the rows ({error}); point TMPDIR at a disk with more room"
            raise ReelqError(message) from None

    def __len__(self) -> int:
        """How many clips the good rows ask for."""
        return self._spool.count_clips()

    @property
    def bad_rows(self) -> int:
        return self._spool.count_bad()

    def problems(self) -> Iterator[str]:
        """Where each bad row is and what is wrong with it, in file order."""
        return (f"{place}: {problem}" for place, problem in self._spool.problems())

    def check(self) -> None:
        """Raises BadRows if there is one."""
        if bad := self.bad_rows:
            first = ". ".join(itertools.islice(self.problems(), 3))
            raise BadRows(f"{bad:,} row(s) cannot run, so nothing was queued. {first}")

    def requests(self) -> Iterator[dict[str, Any]]:
        """The request for each clip, in file order. `input` is a path until it is uploaded."""
        shared = self._shared | self._destination
        for clip in self._spool.clips():
            del clip["id"], clip["output_index"]
            yield clip | {field: value for field, value in shared.items() if field not in clip}

    def close(self) -> None:
        self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _load(
        self, records: Iterator[Record], maker: RowMaker, on_progress: Callable[[int], None] | None
    ) -> None:
        count = 0
        for count, record in enumerate(records, 1):
            try:
                if record.problem:
                    raise InvalidRequest(record.problem)
                self._spool.add(record.place, maker.make(record.cells))
            except InvalidRequest as error:
                self._spool.add_bad(record.place, error.message)
            if on_progress and count % 1000 == 0:
                on_progress(count)
        if not count:
            raise Unreadable(". ".join(["There are no rows to submit", *self.warnings]))

    def _warn(self, text: str) -> None:
        if text not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(text)


def _known(encoding: str) -> str:
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise InvalidRequest(f"encoding: {brief(encoding)} is unknown; try cp1252") from None
    return encoding
