"""The pool of connections to Postgres or SQLite, and the little SQL in which the two differ."""

import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from ...spec.errors import CannotServe
from ..errors import DatabaseUnavailable
from ..settings import DATABASE_TIMEOUT_SECONDS, Settings
from .reserve import Reserve
from .sqlite import Sqlite

if TYPE_CHECKING:
    from .postgres import Postgres

Row = sa.Row[*tuple[Any, ...]]

# An attempt to connect that takes longer than this to fail has hung, rather than been refused.
_HANG_SECONDS = 1.0


class Moment(sa.TypeDecorator[datetime]):
    """A column type for times, which are stored and read in UTC."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return None if value is None else value.astimezone(UTC)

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
    """Return the time by the database's clock, so that the clocks of the nodes need not agree."""
    return _Now(plus_seconds)


def greatest(a: Any, b: Any) -> sa.ColumnElement[Any]:
    """Return the larger of two SQL values, in a form that both databases take."""
    return sa.case((a > b, a), else_=b)


def upsert_into(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """Return what `Database.insert` does, for a caller that has only a connection."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table)
    return postgresql.insert(table)


class Database:
    """A connection pool in which every statement has a deadline.

    A transient fault raises `DatabaseUnavailable`, and a permanent one `DatabaseBroken`. A write
    that raised `DatabaseUnavailable` may still have been committed.
    """

    def __init__(
        self, url: str, lease_seconds: float, timeout_seconds: float = DATABASE_TIMEOUT_SECONDS
    ) -> None:
        try:
            address = sa.make_url(url)
        except (sa.exc.ArgumentError, ValueError):
            raise CannotServe(
                "REELQ_DATABASE_URL should look like postgresql://user:password@host/name"
            ) from None
        self.is_sqlite = address.get_backend_name() == "sqlite"
        sqlite_file = Path(address.database or "").resolve() if self.is_sqlite else None
        self._engine = sa.create_engine(
            address,
            isolation_level="AUTOCOMMIT",
            skip_autocommit_rollback=False,
            pool_size=10,
            max_overflow=5,
            pool_timeout=timeout_seconds,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        self._backend: Sqlite | Postgres
        if sqlite_file:
            self._backend = Sqlite(self._engine, sqlite_file, timeout_seconds)
        else:
            from . import postgres  # The embedded deployment need not load the driver.

            self._backend = postgres.Postgres(self._engine, lease_seconds, timeout_seconds)
        sa.event.listen(self._engine, "handle_error", self._reconnect_if_needed)
        self.reserve = Reserve(sqlite_file, self._empty_sqlite_log)
        self._connecting_hangs = False
        self._retry_lock = threading.Lock()

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """Yield a connection on which each statement commits by itself, so it never holds a
        lock."""
        try:
            with self._check_out() as connection:
                yield connection
        except sa.exc.TimeoutError as error:
            raise DatabaseUnavailable(
                "The database is too slow: every connection is busy"
            ) from error
        except (sa.exc.DBAPIError, self._backend.driver_error) as error:
            fault = self._backend.explain(getattr(error, "orig", error))
            if fault is None:
                raise
            raise fault from error

    @contextmanager
    def transaction(self, *, deadline: bool = True) -> Iterator[sa.Connection]:
        """Yield a connection in a transaction, which commits if the block raises no error.

        Keep storage and HTTP calls outside it. Without `deadline` its statements may take any time,
        as those of a migration do.
        """
        with self.connect() as connection:
            connection.exec_driver_sql(self._backend.begin)
            with nullcontext() if deadline else self._backend.without_deadline(connection):
                yield connection
                connection.commit()

    def require_writable(self) -> None:
        """Raise `DatabaseUnavailable` unless the database answers and would take a write."""
        with self.connect() as connection:
            self._backend.require_writable(connection)

    def time(self) -> datetime:
        """Return the time by the database's clock."""
        with self.connect() as connection:
            return connection.execute(sa.select(now())).scalar_one()

    def lock(self, connection: sa.Connection, name: str) -> None:
        """Lock a name until the transaction ends. SQLite needs no lock, as it runs one at a
        time."""
        if not self.is_sqlite:
            key = sa.cast(zlib.crc32(name.encode()), sa.BigInteger)
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))

    def insert(self, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
        """Return an insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def close(self) -> None:
        self._engine.dispose()

    def _check_out(self) -> sa.Connection:
        """Take a connection from the pool.

        While connecting hangs, one thread tries again and the others fail at once. Otherwise
        requests would queue for their turn to time out, far beyond any deadline.
        """
        is_retry = self._connecting_hangs
        started = time.monotonic()
        if is_retry and not self._retry_lock.acquire(blocking=False):
            raise DatabaseUnavailable("The database does not answer: new connections time out")
        try:
            connection = self._engine.connect()
        except sa.exc.DBAPIError:
            self._connecting_hangs = time.monotonic() - started > _HANG_SECONDS
            raise
        finally:
            if is_retry:
                self._retry_lock.release()
        self._connecting_hangs = False
        return connection

    def _empty_sqlite_log(self) -> None:
        with self.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def _reconnect_if_needed(self, context: sa.engine.ExceptionContext) -> None:
        if self._backend.needs_new_connections(context.original_exception):
            context.is_disconnect = True


def open_database(settings: Settings) -> Database:
    """Open the database that the settings name, or else SQLite in the data folder."""
    url = settings.database_url
    if not url:
        try:
            settings.data_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CannotServe(f"The data folder cannot be made: {error}; name another") from None
        url = sa.URL.create("sqlite", database=str(settings.sqlite_path)).render_as_string()
    return Database(url, settings.lease_seconds, settings.database_timeout_seconds)
