"""Finds and inserts a thousand rows at once, in the quickest way that each database has."""

from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from .database import Database


def among(db: Database, column: sa.Column[str], values: Collection[str]) -> sa.ColumnElement[bool]:
    """Return the condition `column IN values`. Postgres gets one array, which is quicker."""
    if db.is_sqlite:
        return column.in_(values)
    return column == sa.any_(sa.literal(list(values), sa.ARRAY(sa.Text)))


def insert_many(
    db: Database, connection: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]]
) -> None:
    """Insert rows that have the same keys and hold no SQL expressions. Postgres uses COPY."""
    if not rows:
        return
    if db.is_sqlite:
        connection.execute(table.insert(), rows)
        return
    names = list(rows[0])
    driver: Any = connection.connection.driver_connection
    statement = f"COPY {table.name} ({', '.join(names)}) FROM STDIN"
    try:
        with driver.cursor() as cursor, cursor.copy(statement) as copy:
            for values in map(itemgetter(*names), rows):
                copy.write_row(values)
    except connection.dialect.loaded_dbapi.Error:
        # COPY bypasses SQLAlchemy, which would otherwise go on using a dead connection.
        connection.invalidate()
        raise
