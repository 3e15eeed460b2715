"""Moves the ledger's entries into sums by time bucket, and reads both as one."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from ...spec.admin import Step
from ..db.database import Database, Row, now
from ..db.tables import KEY, ledger, rollups
from . import latencies
from .buckets import KEPT, LENGTHS
from .ledger import RUNNING_SO_FAR
from .totals import Totals, UsageKey, add_up

FOLD_SECONDS = 2.0

_ENTRIES_A_FOLD = 500
_MOST_UNFOLDED = 2000
_OLDEST = sa.select(ledger).order_by(ledger.c.id)
_COLUMNS = rollups.c.start, *(rollups.c[name] for name in KEY), rollups.c.sums, rollups.c.latencies


class UsagePart(NamedTuple):
    """Some of one key's usage in one bucket. The caller adds up the parts that share both."""

    start: datetime
    key: UsageKey
    sums: Mapping[str, float]
    latencies: Sequence[bytes]


def fold(db: Database) -> int:
    """Empty the ledger into the rollups, and return how many entries that was."""
    oldest_ids = _OLDEST.with_only_columns(ledger.c.id).limit(_ENTRIES_A_FOLD)
    folded = 0
    while True:
        with db.transaction() as connection:
            db.lock(connection, "rollups")
            taking = ledger.delete().where(ledger.c.id.in_(oldest_ids)).returning(ledger)
            if entries := connection.execute(taking).all():
                for step in LENGTHS:
                    add(db, connection, step, add_up(entries, step))
                _forget_old(connection)
        folded += len(entries)
        if len(entries) < _ENTRIES_A_FOLD:
            return folded


def add(
    db: Database,
    connection: sa.Connection,
    step: Step,
    new: dict[tuple[datetime, UsageKey], Totals],
) -> None:
    """Add totals to the stored buckets. The caller must hold the rollups' lock."""
    starts = {start for start, _ in new}
    stored = sa.select(*_COLUMNS).where(rollups.c.step == step, rollups.c.start.in_(starts))
    for row in connection.execute(stored).all():
        if totals := new.get((row.start, UsageKey.of(row))):
            totals.add(row.sums, row.latencies)
    rows = []
    for (start, key), totals in new.items():
        amounts = {"sums": totals.sums, "latencies": latencies.compacted(totals.latencies)}
        rows.append({"step": step, "start": start, **key._asdict(), **amounts})
    insert = db.insert(rollups)
    values = {"sums": insert.excluded.sums, "latencies": insert.excluded.latencies}
    upsert = insert.on_conflict_do_update(index_elements=list(rollups.primary_key), set_=values)
    connection.execute(upsert, rows)


def _forget_old(connection: sa.Connection) -> None:
    for step, kept in KEPT.items():
        old = rollups.c.start < now(-(kept + LENGTHS[step]).total_seconds())
        connection.execute(rollups.delete().where(rollups.c.step == step, old))


def read(
    db: Database, step: Step, since: datetime, until: datetime, only: Mapping[str, str]
) -> Iterator[UsagePart]:
    """Yield the usage in those buckets up to this instant, for the keys that match `only`."""
    stored = sa.select(*_COLUMNS).filter_by(step=step, **only)
    stored = stored.where(rollups.c.start >= since, rollups.c.start < until)
    with db.transaction() as connection:
        if not db.is_sqlite:  # Without one snapshot, an entry being folded would count twice.
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        rows = connection.execute(stored).all()
        entries: list[Row] = list(connection.execute(_OLDEST.limit(_MOST_UNFOLDED)))
        entries += connection.execute(RUNNING_SO_FAR)
    for row in rows:
        yield UsagePart(row.start, UsageKey.of(row), row.sums, [row.latencies])
    for (start, key), totals in add_up(entries, step).items():
        if since <= start < until and key.matches(only):
            yield UsagePart(start, key, totals.sums, totals.latencies)
