"""A manifest is a set of rows, all of which are read and checked before any is sent."""

import itertools
import os
import sqlite3
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...spec.batch import Flags, Reading
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.jsontext import brief
from ...spec.request import RELEASE
from . import flags, lerobot
from .columns import ColumnMap, Survey, UnclearColumns, with_structured_prompt
from .files import Files
from .readers import is_one_recording, read_records
from .records import Record, RecordFile, Unreadable, Warn, entries_of, plain, read_entries
from .rows import RowMaker, TableSettings
from .spool import Spool
from .sweep import Sweep

Rows = str | os.PathLike[str] | Iterable[Any]
"""A path, a DataFrame, or an iterable of dicts or of prompts."""

_MAX_WARNINGS = 50
_RECORDS_BETWEEN_REPORTS = 1000


class BadRows(InvalidRequest):
    """Some rows cannot run, so nothing was queued. `Manifest.problems` lists them all."""

    code = "bad_rows"


@dataclass(frozen=True)
class Table:
    """The rows of a source under one set of flags."""

    flags: Flags
    columns: ColumnMap
    rows: Spool
    destination: dict[str, str]
    """The model and the pool, if flags or rows name them."""
    release: int
    unfilled: list[str]
    """The names in braces that prompts have, and for which `vary` has no values."""
    unused: list[str]
    """The names that `vary` has values for, and no prompt has."""

    @property
    def shared(self) -> dict[str, object]:
        """The defaults that are sent once in each call, and not with each row."""
        defaults = self.flags.defaults
        return {name: defaults[name] for name in defaults.keys() & {"negative_prompt"}}


class Manifest:
    """The rows of a file, a folder, a LeRobot dataset, a DataFrame, or some dicts or prompts.

    `defaults` are request fields for the rows that leave them out, `num_outputs` is how many clips
    each row gets, and `vary` has the values of each `{NAME}` in the prompts. `sample` keeps only a
    spread of that many rows. The files in the columns `attach` travel with their rows into every
    export. `camera` names one or more cameras of a LeRobot dataset, or is "all".

    The source is read when the manifest is first used, so that a batch can add the flags that it
    remembers. A source that cannot be read raises an error then. A bad row does not, and is listed
    by `problems`.
    """

    def __init__(
        self,
        source: Rows,
        *,
        num_outputs: int | None = None,
        vary: Mapping[str, Iterable[object]] | None = None,
        sample: int | None = None,
        prompt_column: str | None = None,
        metadata_columns: Collection[str] = (),
        attach: Collection[str] = (),
        verbatim: bool = False,
        encoding: str | None = None,
        sheet: str | None = None,
        camera: str | Collection[str] | None = None,
        on_progress: Callable[[int], None] | None = None,
        **defaults: Any,
    ) -> None:
        if sample is not None and sample < 1:
            raise InvalidRequest(f"sample: {sample} is not a number of rows")
        cameras = _names(camera or ())
        given = defaults | {
            "num_outputs": num_outputs,
            "vary": Sweep(vary or {}).values or None,
            "prompt_column": prompt_column,
            "metadata_columns": _names(metadata_columns) or None,
            "attach": _names(attach) or None,
            "verbatim": verbatim or None,
            "encoding": encoding,
            "sheet": sheet,
            "camera": cameras[0] if len(cameras) == 1 else cameras or None,
        }
        self._given = {name: plain(value) for name, value in given.items() if value is not None}
        # Which sizes exist depends on the mode, which a batch may remember.
        flags.check({name: value for name, value in self._given.items() if name != "size"})
        self.sample = sample
        self._on_progress = on_progress or (lambda rows: None)
        self._cleanup = ExitStack()
        self._warnings: list[str] = []
        self._read_with: tuple[dict[str, Any], int] | None = None
        self._table: Table | None = None
        self._path: Path | None = None
        self._entries: RecordFile | None = None
        if isinstance(source, str | os.PathLike):
            self._path = Path(source)
            if not os.path.exists(source):  # noqa: PTH110 (never raises)
                raise Unreadable(f"{source}: cannot be read: No such file or directory")
        else:
            self._entries = RecordFile(read_entries(entries_of(source)))
            self._cleanup.callback(self._entries.close)
        self.is_dataset = self._path is not None and lerobot.is_dataset(self._path)
        if not self.is_dataset:
            refusal = "is only for a LeRobot dataset, with meta/info.json"
            if cameras:
                raise InvalidRequest(f"camera: {refusal}")
            if self._given.get("action_stats") == flags.DATASET_STATS:
                raise InvalidRequest(f"action_stats: {refusal}")

    def __len__(self) -> int:
        """Return how many clips the good rows ask for."""
        return self.table.rows.count_clips()

    @property
    def table(self) -> Table:
        """The rows under the flags of the batch that they last went to, or else under their own."""
        if self._table is not None:
            return self._table
        table, _ = self.read(None)
        return table

    @property
    def summary(self) -> str:
        """What the rows and columns were taken for."""
        modes = ", ".join(f"{rows:,} {mode}" for mode, rows in self.table.rows.count_modes())
        return f"Rows: {modes or 'none that can run'}. {self.table.columns}"

    @property
    def warnings(self) -> list[str]:
        unfilled = [
            f"{{{name}}} stays in the prompts as it is; --vary {name}=A,B would fill it"
            for name in self.table.unfilled[:5]
        ]
        return self._warnings + unfilled

    @property
    def bad_rows(self) -> int:
        return self.table.rows.count_bad()

    def problems(self) -> Iterator[str]:
        """Yield where each bad row is and what is wrong with it, in file order."""
        return (f"{place}: {problem}" for place, problem in self.table.rows.problems())

    def check(self) -> None:
        """Raise BadRows if any row is bad."""
        if bad := self.bad_rows:
            first = ". ".join(itertools.islice(self.problems(), 3))
            raise BadRows(f"{bad:,} row(s) cannot run, so nothing was queued. {first}")

    def requests(self) -> Iterator[dict[str, Any]]:
        """Yield the request for each clip, in file order. `input` is a path until its upload."""
        shared = self.table.shared | self.table.destination
        for clip in self.table.rows.clips():
            del clip["id"], clip["output_index"]
            for name in "sources", "group", "attachments":
                clip.pop(name, None)
            yield clip | {field: value for field, value in shared.items() if field not in clip}

    def read(
        self, remembered: Flags | None, release: int = RELEASE
    ) -> tuple[Table, dict[str, Any]]:
        """Read the rows with a batch's flags under their own, and return those that applied too.

        `release` is the one whose defaults that batch keeps.
        """
        keywords, inherited = flags.merge(self._given, remembered)
        if self._table is None or (keywords, release) != self._read_with:
            try:
                table = self._read_source(keywords, release)
            except InvalidRequest as error:
                if not inherited or isinstance(error, UnclearColumns):
                    raise
                hint = f"The batch remembers {brief(inherited, 200)}, which --reset-flags forgets"
                raise type(error)(f"{error}. {hint}") from None
            self._table, self._read_with = table, (keywords, release)
        return self._table, inherited

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _read_source(self, keywords: dict[str, Any], release: int) -> Table:
        checked = flags.check(keywords)
        self._warnings = []
        destination = {name: keywords[name] for name in keywords.keys() & {"model", "pool"}}
        settings = TableSettings(checked, destination, release)
        folder = Path()
        if self._path:
            folder = self._path if self._path.is_dir() else self._path.parent
        with ExitStack() as stack:
            records = self._entries
            if records is None:
                records = RecordFile(self._read_path(checked))
                stack.callback(records.close)
            table = _make_table(
                records, folder, settings, self.sample, self._warn, self._on_progress
            )
        self._cleanup.callback(table.rows.close)
        unused = [name for name in table.unused if name in self._given.get("vary", {})]
        if unused and not table.rows.count_bad():
            raise InvalidRequest(f"vary: no prompt has {{{unused[0]}}} in it to be filled")
        return table

    def _read_path(self, checked: Flags) -> Iterator[Record]:
        assert self._path
        if not self.is_dataset:
            if "controls" in checked.defaults and is_one_recording(self._path):
                name = self._path.resolve().name
                return iter([Record(name, {"id": name, "input": "."})])
            return read_records(self._path, checked.reading or Reading(), self._warn)
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="reelq-episodes-"))
        return lerobot.read_episodes(self._path, checked, Path(scratch), self._warn)

    def _warn(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.append(text)


def _names(given: str | Collection[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


def _make_table(
    records: RecordFile,
    folder: Path,
    settings: TableSettings,
    sample: int | None,
    warn: Warn,
    on_progress: Callable[[int], None],
) -> Table:
    """Decide what the columns are, and check each record. A bad one becomes a bad row."""
    if not records.count:
        raise Unreadable("There are no rows to submit")
    flags = settings.flags
    reading, files = flags.reading or Reading(), Files(folder)
    survey = Survey(reading, files)
    for record in records:
        survey.add(with_structured_prompt(record, reading))
    columns = survey.decide(flags.defaults)
    for warning in columns.warnings():
        warn(warning)

    maker, rows = RowMaker(columns, settings, files, warn), Spool()
    untyped, filled = set(flags.vary), set(flags.vary)
    try:
        for count, record in enumerate(records, 1):
            _add_rows(rows, maker, with_structured_prompt(record, reading))
            filled.update(record.placeholders)
            if record.untyped:
                untyped.update(record.cells.keys() & columns.metadata)
            if count % _RECORDS_BETWEEN_REPORTS == 0:
                on_progress(count)
        on_progress(records.count)
        rows.refuse_overlapping_seeds()
        if sample:
            rows.keep_sample(sample)
    except sqlite3.OperationalError as error:
        message = f"Cannot keep the rows ({error}); point TMPDIR at a disk with more room"
        raise ReelqError(message) from None
    return Table(
        flags=flags.model_copy(update={"untyped_columns": sorted(untyped)}),
        columns=columns,
        rows=rows,
        destination=maker.destination,
        release=settings.release,
        unfilled=sorted(maker.sweep.seen - filled),
        unused=sorted(flags.vary.keys() - maker.sweep.seen),
    )


def _add_rows(rows: Spool, maker: RowMaker, record: Record) -> None:
    if record.problem:
        return rows.add_bad(record.place, record.problem)
    try:
        for row in maker.rows_of(record):
            rows.add(record.place, row)
    except InvalidRequest as error:
        rows.add_bad(record.place, error.message)
