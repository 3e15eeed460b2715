"""Connections to Postgres or SQLite, and the little SQL in which the two differ."""

import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from ...spec.errors import CannotServe
from ..errors import DatabaseAway
from ..settings import Settings

# A connection that has rested this long is tried before use, so a restart fails no request.
_PING_AFTER_SECONDS = 1.0


class Moment(sa.TypeDecorator[datetime]):
    """A time in UTC."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


class _Now(FunctionElement[datetime]):
    type = Moment()
    inherit_cache = True


@compiles(_Now, "postgresql")
def _postgres_now(element: _Now, compiler: SQLCompiler, **options: Any) -> str:
    seconds = compiler.process(element.clauses, **options)
    return f"(statement_timestamp() + make_interval(secs => {seconds}))"


@compiles(_Now)
def _sqlite_now(element: _Now, compiler: SQLCompiler, **options: Any) -> str:
    return f"now_plus({compiler.process(element.clauses, **options)})"


def now(plus_seconds: float | sa.ColumnElement[float] = 0.0) -> sa.ColumnElement[datetime]:
    """The database's clock, the only one that leases go by."""
    return _Now(plus_seconds)


def greatest(a: Any, b: Any) -> sa.ColumnElement[Any]:
    return sa.case((a > b, a), else_=b)


class Database:
    """A connection pool whose every fault of reach is a `DatabaseAway`."""

    def __init__(self, url: str, lease_seconds: float) -> None:
        try:
            address = sa.make_url(url)
        except (sa.exc.ArgumentError, ValueError):
            raise CannotServe(
                "REELQ_DATABASE_URL should look like postgresql://user:password@host/name"
            ) from None
        self.is_sqlite = address.get_backend_name() == "sqlite"
        self._lease_seconds = lease_seconds
        patience = {"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 20_000}
        self._engine = sa.create_engine(
            address,
            isolation_level="AUTOCOMMIT",
            skip_autocommit_rollback=False,
            connect_args={"timeout": 30} if self.is_sqlite else patience,
            pool_size=10,
            max_overflow=5,
            pool_timeout=10,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        if self.is_sqlite:
            sa.event.listen(self._engine, "connect", _prepare_sqlite)
        else:
            sa.event.listen(self._engine, "connect", self._prepare_postgres)
            sa.event.listen(self._engine, "checkout", self._ping_if_rested)

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """A connection on which each statement commits by itself, so it never holds a lock."""
        try:
            with self._engine.connect() as connection:
                yield connection
        except sa.exc.TimeoutError as error:
            raise DatabaseAway("The database is too slow: every connection is busy") from error
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated or isinstance(error, sa.exc.OperationalError):
                cause = str(error.orig).strip().partition("\n")[0]
                raise DatabaseAway(f"The database does not answer: {cause}") from error
            raise

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """All or nothing. Keep storage and HTTP calls outside."""
        with self.connect() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else "BEGIN")
            yield connection
            connection.commit()

    def time(self) -> datetime:
        with self.connect() as connection:
            return connection.execute(sa.select(now())).scalar_one()

    def lock(self, connection: sa.Connection, name: str) -> None:
        """Run alone among the transactions that lock this name. SQLite's always do."""
        if not self.is_sqlite:
            key = sa.cast(zlib.crc32(name.encode()), sa.BigInteger)
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))

    def insert(self, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
        """An insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def close(self) -> None:
        self._engine.dispose()

    def _prepare_postgres(self, connection: Any, record: Any) -> None:
        # A process frozen inside a transaction would otherwise hide its rows for good.
        milliseconds = round(self._lease_seconds * 1000)
        connection.execute(f"SET idle_in_transaction_session_timeout = {milliseconds}")
        connection.execute("SET jit = off")
        connection.commit()

    def _ping_if_rested(self, connection: Any, record: Any, proxy: Any) -> None:
        moment = time.monotonic()
        rested = moment - record.info.get("used_at", moment)
        record.info["used_at"] = moment
        if rested > _PING_AFTER_SECONDS:
            try:
                self._engine.dialect.do_ping(connection)
            except self._engine.dialect.loaded_dbapi.Error as error:
                raise sa.exc.InvalidatePoolError from error


def open_database(settings: Settings) -> Database:
    if settings.database_url:
        return Database(settings.database_url, settings.lease_seconds)
    try:
        settings.data_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CannotServe(f"The data folder cannot be made: {error}; name another") from None
    url = sa.URL.create("sqlite", database=str(settings.sqlite_path)).render_as_string()
    return Database(url, settings.lease_seconds)


def _prepare_sqlite(connection: sqlite3.Connection, record: Any) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.create_function("now_plus", 1, _now_plus)


def _now_plus(seconds: float) -> str:
    """In SQLAlchemy's format for SQLite, whose own clock stops at milliseconds."""
    return f"{datetime.now(UTC) + timedelta(seconds=seconds):%Y-%m-%d %H:%M:%S.%f}"


Row = sa.Row[*tuple[Any, ...]]
