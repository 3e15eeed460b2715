"""Inserting many rows at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from ..database import Database
from ..errors import DatabaseAway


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
            for row in rows:
                copy.write_row([row[name] for name in names])
    except connection.dialect.loaded_dbapi.OperationalError as error:
        # SQLAlchemy has not seen it, and so has not dropped the connection.
        connection.invalidate()
        cause = str(error).strip().partition("\n")[0]
        raise DatabaseAway(f"The database does not answer: {cause}") from error
