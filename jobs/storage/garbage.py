"""Deletes files from the store. Only prefixes that the database lists as garbage are deleted."""

import sqlalchemy as sa

from ..db.database import Database, now, upsert_into
from ..db.tables import garbage
from .store import Store

# A worker that was frozen may upload after the first sweep, and die before it can say so. A
# prefix is therefore swept once more, a day later.
_SECOND_SWEEP_SECONDS = 86400
_RETRY_SECONDS = 10


def add(connection: sa.Connection, prefix: str, after_seconds: float = 0) -> None:
    """List a prefix, so that upkeep deletes its files after that many seconds."""
    times = {"due_at": now(after_seconds), "forget_at": now(_SECOND_SWEEP_SECONDS)}
    insert = upsert_into(connection, garbage).values(prefix=prefix, **times)
    connection.execute(insert.on_conflict_do_update(index_elements=["prefix"], set_=times))


def spare(connection: sa.Connection, prefix: str) -> None:
    """Take a prefix off the list."""
    connection.execute(garbage.delete().where(garbage.c.prefix == prefix))


def sweep(db: Database, store: Store, limit: int = 200) -> int:
    """Delete what is due and return how many prefixes that was."""
    due = sa.select(garbage.c.prefix).where(garbage.c.due_at <= now()).order_by(garbage.c.due_at)
    with db.connect() as connection:
        if not connection.execute(due.limit(1)).first():
            return 0
        taken = connection.execute(
            garbage.update()
            .where(garbage.c.prefix.in_(due.limit(limit).with_for_update(skip_locked=True)))
            .values(due_at=now(_RETRY_SECONDS))
            .returning(garbage.c.prefix, garbage.c.due_at)
        ).all()
    for prefix, due_at in taken:
        store.delete_prefix(prefix)
        # An entry that was added again meanwhile has another time, and stays due.
        unchanged = sa.and_(garbage.c.prefix == prefix, garbage.c.due_at == due_at)
        with db.connect() as connection:
            connection.execute(garbage.delete().where(unchanged, garbage.c.forget_at <= now()))
            connection.execute(garbage.update().where(unchanged).values(due_at=garbage.c.forget_at))
    return len(taken)
