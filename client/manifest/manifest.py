"""A manifest is a set of rows, all of which are read and checked before any is sent."""

import itertools
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from ...spec.errors import InvalidRequest, ReelqError
from ...spec.jsontext import brief
from . import lerobot
from .readers import read_records
from .records import Record, Unreadable
from .replay import Replay
from .rows import RowMaker
from .spool import Spool

_MAX_WARNINGS = 50


class BadRows(InvalidRequest):
    """Some rows cannot run, so nothing was queued. `Manifest.problems` lists them all."""

    code = "bad_rows"


class Manifest:
    """The rows of a file, a folder of JSON files, a LeRobot dataset, or an iterable of dicts.

    `defaults` are request fields for the rows that leave them out, and `num_outputs` is how many
    clips each row gets. Submitting to a batch adds those that the batch remembers. A bad row does
    not raise an error, but is listed by `problems`. A source that cannot be read at all does.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
        *,
        num_outputs: int | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        camera: str | None = None,
        on_progress: Callable[[int], None] | None = None,
        **defaults: Any,
    ) -> None:
        self.warnings: list[str] = []
        self._records: Callable[[], Iterator[Record]]
        self._closable: Replay | lerobot.Episodes | None = None
        if isinstance(source, str | os.PathLike) and lerobot.is_dataset(Path(source)):
            self._folder = Path(source)
            self._records = self._closable = lerobot.Episodes(self._folder, camera, self._warn)
        elif camera is not None:
            raise InvalidRequest("camera: is only for a LeRobot dataset, which has meta/info.json")
        elif isinstance(source, str | os.PathLike):
            path, encoding = Path(source), encoding and _known(encoding)
            self._folder = path if path.is_dir() else path.parent
            self._records = lambda: read_records(path, encoding, sheet, self._warn)
        else:
            self._folder = Path()
            self._records = self._closable = Replay(source)
        given = defaults | {"num_outputs": num_outputs}
        self._given = {name: value for name, value in given.items() if value is not None}
        self._inherited: dict[str, Any] = {}
        self._load(self._given, on_progress)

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
        """Raises BadRows if any row is bad."""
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
        if self._closable:
            self._closable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _inherit(self, remembered: dict[str, Any]) -> dict[str, Any]:
        """Apply those of a batch's flags that were not given, and return them."""
        missing = {name: value for name, value in remembered.items() if name not in self._given}
        if missing != self._inherited:
            earlier = self._spool
            try:
                self._load(missing | self._given, None)
            except InvalidRequest as error:
                hint = f"The batch remembers {brief(missing, 200)}, which --reset-flags forgets"
                raise InvalidRequest(f"{error}. {hint}") from None
            earlier.close()
            self._inherited = missing
        return missing

    def _load(self, flags: dict[str, Any], on_progress: Callable[[int], None] | None) -> None:
        maker, spool, count = RowMaker(self._folder, flags, self._warn), Spool(), 0
        try:
            for count, record in enumerate(self._records(), 1):
                try:
                    if record.problem:
                        raise InvalidRequest(record.problem)
                    spool.add(record.place, maker.make(record))
                except InvalidRequest as error:
                    spool.add_bad(record.place, error.message)
                if on_progress and count % 1000 == 0:
                    on_progress(count)
        except sqlite3.OperationalError as error:
            message = f"Cannot keep the rows ({error}); point TMPDIR at a disk with more room"
            raise ReelqError(message) from None
        if not count:
            raise Unreadable(". ".join(["There are no rows to submit", *self.warnings]))
        # `Submission` reads these too.
        self._spool, self._flags = spool, maker.flags
        self._shared, self._destination = maker.shared, maker.destination

    def _warn(self, text: str) -> None:
        if text not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(text)


def _known(encoding: str) -> str:
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise InvalidRequest(f"encoding: {brief(encoding)} is unknown; try cp1252") from None
    return encoding
