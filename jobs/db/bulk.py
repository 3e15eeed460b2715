"""Finding and inserting a thousand rows at once, by the quickest way that each database has."""

from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from ..errors import DatabaseAway
from .database import Database


def among(db: Database, column: sa.Column[str], values: Collection[str]) -> sa.ColumnElement[bool]:
    """For Postgres, one array and not a thousand parameters to number and parse."""
    if db.is_sqlite:
        return column.in_(values)
    return column == sa.any_(sa.literal(list(values), sa.ARRAY(sa.Text)))


def insert_many(
    db: Database, connection: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]]
) -> None:
    """Rows have the same keys and plain values. Postgres takes them by COPY."""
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
    except connection.dialect.loaded_dbapi.OperationalError as error:
        # SQLAlchemy has not seen it, and so has not dropped the connection.
        connection.invalidate()
        cause = str(error).strip().partition("\n")[0]
        raise DatabaseAway(f"The database does not answer: {cause}") from error
