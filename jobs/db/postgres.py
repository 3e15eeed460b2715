"""What is particular to Postgres: deadlines, connection poolers, and what its errors mean."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg.abc import PQGen

from ... import __version__
from ...spec.errors import ReelqError
from ..errors import DatabaseBroken, DatabaseFull, DatabaseUnavailable

T = TypeVar("T")

# The URL may set any of these to another value.
_DEFAULT_PARAMETERS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "tcp_user_timeout": 20_000,
    "application_name": f"reelq {__version__}",  # A migration looks for other versions by this.
}
# A connection that has been idle this long is pinged before use, so a restart fails no request.
PING_AFTER_SECONDS = 1.0
_PING_SECONDS = 2.0
_CANCEL_SECONDS = 1.0
# No query shows that the disk is full, so a failed write counts as proof for this long.
_FULL_SECONDS = 5.0

# The constants below hold Postgres's error codes, or the classes that those start with.
_READ_ONLY, _DISK_FULL = "25006", "53100"
# These stand for connection, idle transaction, deadlock, resources, lock timeout, shutdown and I/O.
_TRANSIENT = ("08", "25P03", "40", "53", "55P03", "57", "58")
# These stand for login, schema, permission, column, table and corruption.
_PERMANENT = ("28", "3F000", "42501", "42703", "42P01", "XX001", "XX002")
# An error from connecting has no code, so it is recognised by its text.
_REFUSED_LOGIN = re.compile(
    r'authentication failed|no password supplied|pg_hba\.conf|permission denied|role ".*" does not'
)


class _NoAnswer(psycopg.OperationalError):
    """A statement has passed its deadline."""


class _Connection(psycopg.Connection[Any]):
    """A connection that gives up on a silent server. Queries, commits and COPY all call `wait`.

    No setting of the server or of TCP can do this. A frozen server runs no timer, and its kernel,
    or a proxy, still acknowledges every packet.
    """

    timeout_seconds: float
    end_session: Callable[[], None] | None = None
    """Ends our session on the server from outside. Behind a pooler we have no session."""

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(self._within_deadline(gen), *args, **kwargs)
        except _NoAnswer:
            # The server may be alive, and still working for us or holding our locks.
            if self.end_session:
                threading.Thread(target=self.end_session, daemon=True).start()
            else:
                with suppress(psycopg.Error):
                    self.cancel_safe(timeout=_CANCEL_SECONDS)
            self.pgconn.finish()
            raise

    def _within_deadline(self, operation: PQGen[T]) -> PQGen[T]:
        """Run one of psycopg's operations, and raise `_NoAnswer` if it outlasts the deadline."""
        deadline = time.monotonic() + self.timeout_seconds
        try:
            wanted = next(operation)
            while True:
                # psycopg resumes us when the socket is ready, and ten times a second otherwise.
                ready = yield wanted
                if not ready and time.monotonic() > deadline:
                    raise _NoAnswer(f"it was silent for {self.timeout_seconds:g} seconds")
                wanted = operation.send(ready)
        except StopIteration as finished:
            result: T = finished.value
            return result


class Postgres:
    """The part of `Database` that is particular to Postgres. `Sqlite` has the same methods."""

    driver_error = psycopg.Error

    def __init__(self, engine: sa.Engine, lease_seconds: float, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._full_until = 0.0
        # Without this limit, a process frozen inside a transaction would lock its rows for ever.
        # The settings are local, since a pooler may run each transaction in another session.
        self.begin = (
            f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = {round(lease_seconds * 1000)};"
            " SET LOCAL jit = off"
        )
        sa.event.listen(engine, "do_connect", self._connect)
        sa.event.listen(engine, "checkout", _ping_if_idle)

    def explain(self, error: BaseException) -> ReelqError | None:
        """Return the fault that a driver's error stands for, or None if it is the caller's bug."""
        code = getattr(error, "sqlstate", None) or ""
        cause = str(error).strip().partition("\n")[0]
        if code == _READ_ONLY:
            return DatabaseUnavailable(f"The database is read-only: {cause}")
        if code == _DISK_FULL:
            self._full_until = time.monotonic() + _FULL_SECONDS
            return DatabaseFull(f"The database's disk is full: {cause}")
        if code.startswith(_PERMANENT) or (not code and _REFUSED_LOGIN.search(cause)):
            return DatabaseBroken(f"The database cannot be used: {cause}")
        if code.startswith(_TRANSIENT) or (
            not code and isinstance(error, psycopg.OperationalError)
        ):
            return DatabaseUnavailable(f"The database does not answer: {cause}")
        return None

    def needs_new_connections(self, error: BaseException) -> bool:
        """Return whether to reconnect. After a failover, old connections reach a read-only
        server."""
        return isinstance(error, psycopg.errors.ReadOnlySqlTransaction)

    @contextmanager
    def without_deadline(self, connection: sa.Connection) -> Iterator[None]:
        connection.exec_driver_sql(
            "SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL statement_timeout = 0"
        )
        with _deadline(connection.connection.driver_connection, float("inf")):
            yield

    def require_writable(self, connection: sa.Connection) -> None:
        if connection.exec_driver_sql("SHOW transaction_read_only").scalar_one() == "on":
            connection.invalidate()
            raise DatabaseUnavailable("The database is read-only, as a standby is")
        if time.monotonic() < self._full_until:
            raise DatabaseFull("The database's disk is full: it has just refused a write")

    def _connect(self, dialect: Any, record: Any, args: Any, parameters: Any) -> _Connection:
        def log_in() -> _Connection:
            options = _DEFAULT_PARAMETERS | parameters | {"autocommit": True}
            connection = _Connection.connect(*args, **options)
            connection.timeout_seconds = self._timeout_seconds
            return connection

        connection = log_in()
        [(process_id, moment)] = connection.execute("SELECT pg_backend_pid(), now()").fetchall()
        # A pooler such as PgBouncer makes up the process id that it announces to its clients.
        if process_id == connection.info.backend_pid:
            connection.execute("SET jit = off")  # Compiling takes longer than any of our queries.
            connection.end_session = partial(_terminate, log_in, process_id, moment)
        else:
            connection.prepare_threshold = None
        return connection


def _terminate(log_in: Callable[[], _Connection], process_id: int, started_by: datetime) -> None:
    """End a session on the server, from a new connection.

    Cancelling would not do, since it has no effect on a session that waits for the rest of a COPY.
    """
    with suppress(psycopg.Error), log_in() as connection:
        connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = %s "
            # After a restart or a failover, the id may belong to another session.
            "AND backend_start <= %s AND usename = session_user AND datname = current_database()",
            (process_id, started_by),
        )


def _ping_if_idle(connection: _Connection, record: Any, proxy: Any) -> None:
    moment = time.monotonic()
    idle_seconds = moment - record.info.get("used_at", moment)
    record.info["used_at"] = moment
    if idle_seconds > PING_AFTER_SECONDS:
        try:
            with _deadline(connection, min(_PING_SECONDS, connection.timeout_seconds)):
                connection.execute(";", prepare=False)
        except psycopg.Error as error:
            raise sa.exc.InvalidatePoolError from error


@contextmanager
def _deadline(connection: Any, seconds: float) -> Iterator[None]:
    usual = connection.timeout_seconds
    connection.timeout_seconds = seconds
    try:
        yield
    finally:
        connection.timeout_seconds = usual
