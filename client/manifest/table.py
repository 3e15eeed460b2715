"""Reads a source once, decides what its columns are, and makes its checked rows."""

import pickle
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...spec.batch import Flags, Reading
from ...spec.errors import InvalidRequest, ReelqError
from .columns import ColumnMap, Survey, with_structured_prompt
from .files import Files
from .records import Record, Unreadable, Warn
from .rows import RowMaker, Setting
from .spool import Spool

_RECORDS_BETWEEN_REPORTS = 1000


class Records:
    """A source's records in a temporary file, since a generator can be read only once."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115 (`close` closes it)
        self.count = 0
        for record in records:
            self._file.write(pickle.dumps(record))
            self.count += 1

    def __iter__(self) -> Iterator[Record]:
        self._file.seek(0)
        for _ in range(self.count):
            yield pickle.load(self._file)

    def close(self) -> None:
        self._file.close()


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


def make_table(
    records: Records,
    folder: Path,
    setting: Setting,
    sample: int | None,
    warn: Warn,
    on_progress: Callable[[int], None],
) -> Table:
    """A bad record becomes a bad row. Columns that are unclear raise an error."""
    if not records.count:
        raise Unreadable("There are no rows to submit")
    flags = setting.flags
    reading, files = flags.reading or Reading(), Files(folder)
    survey = Survey(reading, files)
    for record in records:
        survey.add(with_structured_prompt(record, reading))
    columns = survey.decide(flags.defaults)
    for warning in columns.warnings():
        warn(warning)

    maker, rows = RowMaker(columns, setting, files, warn), Spool()
    untyped = set(flags.vary)
    try:
        for count, record in enumerate(records, 1):
            _add(rows, maker, with_structured_prompt(record, reading))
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
        release=setting.release,
        unfilled=sorted(maker.sweep.seen - flags.vary.keys()),
        unused=sorted(flags.vary.keys() - maker.sweep.seen),
    )


def _add(rows: Spool, maker: RowMaker, record: Record) -> None:
    if record.problem:
        return rows.add_bad(record.place, record.problem)
    try:
        for row in maker.rows_of(record):
            rows.add(record.place, row)
    except InvalidRequest as error:
        rows.add_bad(record.place, error.message)
