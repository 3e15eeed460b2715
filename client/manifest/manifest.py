"""A manifest is a set of rows, all of which are read and checked before any is sent."""

import itertools
import os
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from ...spec.errors import InvalidRequest, ReelqError
from ...spec.jsontext import brief
from . import lerobot
from .readers import read_records
from .records import Reading, Record, Unreadable
from .replay import Replay
from .rows import RowMaker
from .spool import Spool
from .sweep import Sweep

_MAX_WARNINGS = 50


class BadRows(InvalidRequest):
    """Some rows cannot run, so nothing was queued. `Manifest.problems` lists them all."""

    code = "bad_rows"


class Manifest:
    """The rows of a file, a folder of JSON or media files, a LeRobot dataset, or some dicts.

    `defaults` are request fields for the rows that leave them out, `num_outputs` is how many clips
    each row gets, and `vary` has the values of each `{NAME}` in the prompts. Submitting to a batch
    adds those that the batch remembers. `sample` keeps only a spread of that many rows.

    A bad row does not raise an error, but is listed by `problems`. A source that cannot be read at
    all does.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
        *,
        num_outputs: int | None = None,
        vary: Mapping[str, Iterable[object]] | None = None,
        sample: int | None = None,
        prompt_column: str | None = None,
        metadata_columns: Collection[str] = (),
        verbatim: bool = False,
        encoding: str | None = None,
        sheet: str | None = None,
        camera: str | None = None,
        on_progress: Callable[[int], None] | None = None,
        **defaults: Any,
    ) -> None:
        if sample is not None and sample < 1:
            raise InvalidRequest(f"sample: {sample} is not a number of rows")
        self.warnings: list[str] = []
        self.unfilled: list[str] = []
        """The names in braces that prompts have, and for which `vary` has no values."""
        self._sample = sample
        self._reading = Reading(
            encoding=encoding and _known(encoding),
            sheet=sheet,
            prompt_column=prompt_column,
            metadata_columns=frozenset(metadata_columns),
            verbatim=verbatim,
            has_prompt=defaults.get("prompt") is not None,
        )
        self._records: Callable[[], Iterator[Record]]
        self._closable: Replay | lerobot.Episodes | None = None
        if isinstance(source, str | os.PathLike) and lerobot.is_dataset(Path(source)):
            self._folder = Path(source)
            self._records = self._closable = lerobot.Episodes(self._folder, camera, self._warn)
        elif camera is not None:
            raise InvalidRequest("camera: is only for a LeRobot dataset, which has meta/info.json")
        elif isinstance(source, str | os.PathLike):
            path = Path(source)
            self._folder = path if path.is_dir() else path.parent
            self._records = lambda: read_records(path, self._reading, self._warn)
        else:
            self._folder = Path()
            self._records = self._closable = Replay(source)
        given: dict[str, Any] = defaults | {
            "num_outputs": num_outputs,
            "vary": Sweep(vary or {}).values or None,
        }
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
            clip.pop("sources", None)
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
        if "input" in self._given:
            missing.pop("input_source", None)
        # Of the remembered values to vary, those of each name count as a flag of their own.
        vary, given_vary = remembered.get("vary", {}), self._given.get("vary", {})
        if missing_vary := {name: each for name, each in vary.items() if name not in given_vary}:
            missing["vary"] = missing_vary
        if missing != self._inherited:
            earlier = self._spool
            try:
                self._load(missing | self._given | {"vary": vary | given_vary}, None)
            except InvalidRequest as error:
                hint = f"The batch remembers {brief(missing, 200)}, which --reset-flags forgets"
                raise InvalidRequest(f"{error}. {hint}") from None
            earlier.close()
            self._inherited = missing
        return missing

    def _load(self, flags: dict[str, Any], on_progress: Callable[[int], None] | None) -> None:
        maker, spool, count = RowMaker(self._folder, flags, self._reading, self._warn), Spool(), 0
        try:
            for count, record in enumerate(self._records(), 1):
                try:
                    if record.problem:
                        raise InvalidRequest(record.problem)
                    for row in maker.make(record):
                        spool.add(record.place, row)
                except InvalidRequest as error:
                    spool.add_bad(record.place, error.message)
                if on_progress and count % 1000 == 0:
                    on_progress(count)
            if self._sample:
                spool.keep_sample(self._sample)
        except sqlite3.OperationalError as error:
            message = f"Cannot keep the rows ({error}); point TMPDIR at a disk with more room"
            raise ReelqError(message) from None
        if not count:
            raise Unreadable(". ".join(["There are no rows to submit", *self.warnings]))
        sweep = maker.sweep
        if (unused := self._given.get("vary", {}).keys() - sweep.seen) and not spool.count_bad():
            raise InvalidRequest(f"vary: no prompt has {{{min(unused)}}} in it to be filled")
        # `Submission` reads these too.
        untyped = sorted(maker.untyped_columns | sweep.values.keys())
        self._flags = maker.flags.model_copy(
            update={"vary": sweep.values, "untyped_columns": untyped}
        )
        self._spool, self.unfilled = spool, sorted(sweep.seen - sweep.values.keys())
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
