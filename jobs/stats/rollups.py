"""Moves the ledger's entries into sums by time bucket, and reads both as one."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

import sqlalchemy as sa

from ...spec.admin import Step
from ..db.database import Database, now
from ..db.tables import KEY, ledger, rollups
from . import latencies
from .buckets import KEPT, LENGTHS
from .ledger import RUNNING_SO_FAR
from .totals import Entry, Key, Totals, add_up

FOLD_SECONDS = 2.0

Part = tuple[datetime, Key, Mapping[str, float], Sequence[bytes]]
"""A bucket's start and a key, with sums and latencies. The caller adds up parts that share both."""

_ENTRIES_A_FOLD = 500
_MOST_UNFOLDED = 2000
_OLDEST = sa.select(ledger).order_by(ledger.c.id)
_COLUMNS = rollups.c.start, *(rollups.c[name] for name in KEY), rollups.c.sums, rollups.c.latencies


def fold(db: Database) -> int:
    """Empty the ledger into the rollups, and return how many entries that was."""
    some = _OLDEST.with_only_columns(ledger.c.id).limit(_ENTRIES_A_FOLD)
    folded = 0
    while True:
        with db.transaction() as connection:
            db.lock(connection, "rollups")
            taking = ledger.delete().where(ledger.c.id.in_(some)).returning(ledger)
            if entries := connection.execute(taking).all():
                for step in LENGTHS:
                    add(db, connection, step, add_up(entries, step))
                _forget_old(connection)
        folded += len(entries)
        if len(entries) < _ENTRIES_A_FOLD:
            return folded


def add(
    db: Database, connection: sa.Connection, step: Step, new: dict[tuple[datetime, Key], Totals]
) -> None:
    """Add totals to the stored buckets. The caller must hold the rollups' lock."""
    starts = {start for start, _ in new}
    stored = sa.select(*_COLUMNS).where(rollups.c.step == step, rollups.c.start.in_(starts))
    for start, *key, sums, packed in connection.execute(stored).all():
        if same := new.get((start, Key(*key))):
            same.add(sums, packed)
    rows = [
        {"step": step, "start": start, **key._asdict()}
        | {"sums": each.sums, "latencies": latencies.compacted(each.latencies)}
        for (start, key), each in new.items()
    ]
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
) -> Iterator[Part]:
    """The usage in those buckets up to this instant, for the keys that match `only`."""
    stored = sa.select(*_COLUMNS).filter_by(step=step, **only)
    stored = stored.where(rollups.c.start >= since, rollups.c.start < until)
    with db.transaction() as connection:
        if not db.is_sqlite:  # Without one snapshot, an entry being folded would count twice.
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        rows = connection.execute(stored).all()
        entries: list[Entry] = list(connection.execute(_OLDEST.limit(_MOST_UNFOLDED)))
        entries += connection.execute(RUNNING_SO_FAR)
    for start, pool, layout, tenant, batch, sums, packed in rows:
        yield start, Key(pool, layout, tenant, batch), sums, (packed,)
    for (start, key), each in add_up(entries, step).items():
        if since <= start < until and only.items() <= key._asdict().items():
            yield start, key, each.sums, each.latencies
