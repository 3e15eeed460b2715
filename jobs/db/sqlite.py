"""What is particular to SQLite: its clock, its disk, its one machine, and what its errors mean."""

import fcntl
import os
import shutil
import socket
import sqlite3
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from ...spec.errors import CannotServe, ReelqError
from ..errors import DatabaseBroken, DatabaseFull, DatabaseUnavailable

_OLDEST_VERSION = (3, 35)  # It brought RETURNING.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LEAST_FREE_BYTES = 256 << 10
_TRANSIENT = ("BUSY", "LOCKED", "PROTOCOL", "IOERR", "CANTOPEN", "NOMEM")
_PERMANENT = ("CORRUPT", "NOTADB", "PERM")
_MISSING = ("no such table", "no such column", "has no column named")


class Sqlite:
    """The part of `Database` that is particular to SQLite. `Postgres` has the same methods."""

    driver_error = sqlite3.Error
    begin = "BEGIN IMMEDIATE"

    def __init__(self, engine: sa.Engine, file: Path, timeout_seconds: float) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_VERSION:
            raise DatabaseBroken(
                f"This Python has SQLite {sqlite3.sqlite_version}, and reelq needs 3.35. Use "
                "another Python, or name a Postgres in REELQ_DATABASE_URL"
            )
        self._folder, self._timeout_seconds = file.parent, timeout_seconds
        # SQLite itself reports a folder that is read-only or full, or that has no locks.
        with suppress(OSError):
            self._require_one_machine(Path(f"{file}-host"))
        sa.event.listen(engine, "connect", self._prepare_session)

    def explain(self, error: BaseException) -> ReelqError | None:
        """Return the fault that a driver's error stands for, or None if it is the caller's bug."""
        kind = _kind_of(error)
        # A full disk gives an I/O error where SQLite fails to make one of its other files.
        if kind == "FULL" or (kind in ("IOERR", "CANTOPEN") and self._disk_is_full()):
            return self._full_error()
        if kind == "READONLY":
            return DatabaseUnavailable(f"The database in {self._folder} is read-only")
        if kind in _PERMANENT or any(words in str(error) for words in _MISSING):
            return DatabaseBroken(f"The database cannot be used: {error}")
        if kind in _TRANSIENT:
            return DatabaseUnavailable(f"The database does not answer: {error}")
        return None

    def needs_new_connections(self, error: BaseException) -> bool:
        """Return whether to reconnect. A connection that was opened read-only stays so."""
        return _kind_of(error) == "READONLY"

    def without_deadline(self, connection: sa.Connection) -> AbstractContextManager[None]:
        """Do nothing. SQLite's only deadline is for the write lock, which a transaction has."""
        return nullcontext()

    def require_writable(self, connection: sa.Connection) -> None:
        if self._disk_is_full():
            raise self._full_error()
        connection.exec_driver_sql("UPDATE installation SET id = id WHERE false")

    def _require_one_machine(self, note: Path) -> None:
        """Refuse a database that another machine has open, as one on NFS may be.

        Its processes share memory, so those of two machines would corrupt it. Each holds a shared
        lock on `note`, and one that finds no other there writes its own machine into it.
        """
        descriptor, machine = os.open(note, os.O_RDWR | os.O_CREAT, 0o666), this_machine()
        weakref.finalize(self, os.close, descriptor)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(OSError):  # On a full disk, the lock must still become a shared one.
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"{machine} {socket.gethostname()}".encode())
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        user, _, host = os.pread(descriptor, 1024, 0).decode(errors="replace").partition(" ")
        if host and user != machine:
            raise CannotServe(
                f"The database in {self._folder} is open on {host}, and two machines would corrupt "
                "it. Run this there, choose another --data-dir, or name a Postgres in "
                "REELQ_DATABASE_URL"
            )

    def _disk_is_full(self) -> bool:
        try:
            return shutil.disk_usage(self._folder).free < _LEAST_FREE_BYTES
        except OSError:
            return False

    def _full_error(self) -> DatabaseFull:
        return DatabaseFull(
            f"The disk of the data folder {self._folder} is full; delete jobs, set "
            "REELQ_RETENTION_DAYS, or make room on it"
        )

    def _prepare_session(self, connection: sqlite3.Connection, record: Any) -> None:
        connection.execute(f"PRAGMA busy_timeout = {round(self._timeout_seconds * 1000)}")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")
        # Some builds overwrite all that is deleted, which takes room in the write-ahead log.
        connection.execute("PRAGMA secure_delete = FAST")
        connection.create_function("now_plus", 1, _now_plus)


def this_machine() -> str:
    """Return a word that names the running kernel, which a machine's containers share."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()


def _kind_of(error: BaseException) -> str:
    """Return an error's primary code, such as IOERR for SQLITE_IOERR_WRITE."""
    return getattr(error, "sqlite_errorname", "_").split("_")[1]


def _now_plus(seconds: float) -> str:
    """Return the time in SQLAlchemy's format for SQLite, whose own clock has only milliseconds."""
    return f"{datetime.now(UTC) + timedelta(seconds=seconds):%Y-%m-%d %H:%M:%S.%f}"
