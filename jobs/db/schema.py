"""Migrates a database to this version's schema, and checks that the schema can be used."""

import time
from functools import cache
from importlib.resources import files

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from ...spec.errors import CannotServe
from ..errors import DatabaseBroken, DatabaseUnavailable
from .database import Database, now
from .tables import metadata, replicas

_DENIED = sa.text(
    "SELECT privilege || ' on ' || name FROM unnest(CAST(:tables AS text[])) AS name, "
    "unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS privilege "
    "WHERE NOT has_table_privilege(name, privilege)"
)
_MOST_NAMED = 5
# A live process talks to the database about once a second.
_SILENT_SECONDS = 5
# Every schema since the first has these two columns.
_LIVE_WORKERS = (
    sa.select(replicas.c.worker).where(replicas.c.seen_at > now(-_SILENT_SECONDS)).distinct()
)
# Releases 1 and 2 give their sessions no name. The times of another role's sessions are hidden.
_OTHER_SESSIONS = sa.text(
    "SELECT DISTINCT coalesce(host(client_addr), 'role ' || usename) FROM pg_stat_activity "
    "WHERE datname = current_database() AND usename IS NOT NULL AND pid <> pg_backend_pid() "
    "AND application_name ~ '^(reelq |$)' "
    "AND application_name <> current_setting('application_name') "
    "AND (state_change IS NULL OR state_change > clock_timestamp() - make_interval(secs => :age))"
).bindparams(age=_SILENT_SECONDS)
# While a migration waits for a table, every later read of that table waits behind it.
_LOCK_TIMEOUT = sa.text("SET LOCAL lock_timeout = '1s'")
_LOCK_NOT_AVAILABLE = "55P03"


def upgrade(db: Database, revision: str | None = None, *, force: bool = False) -> str:
    """Apply the migrations up to `revision` or the newest in one transaction, and return that.

    It refuses beside live processes of another version, unless it is forced. Several processes may
    call this at the same time.
    """
    target = revision or _revisions()[0]
    with db.connect() as connection:
        found = _known_revision(connection)
    if found == target:
        return target
    if found and not force:
        _require_alone(db, target)
    with db.transaction(deadline=False) as connection:
        db.lock(connection, "schema")
        _known_revision(connection)  # A later version may have migrated while we waited.
        if not db.is_sqlite:
            connection.execute(_LOCK_TIMEOUT)
        config = _config()
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, target)
        except sa.exc.OperationalError as error:
            if getattr(error.orig, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
                raise
            raise DatabaseUnavailable(
                "Another session, such as pg_dump, holds a table that the migration needs. Nothing "
                "was changed; migrate again when it has ended"
            ) from None
    return target


def _require_alone(db: Database, target: str) -> None:
    """Refuse beside live processes. One that has just died is waited out."""
    deadline = time.monotonic() + _SILENT_SECONDS + 1
    while True:
        with db.connect() as connection:
            if _known_revision(connection) == target:  # Another new process has migrated.
                return
            live = [f"the worker {name}" for name in connection.scalars(_LIVE_WORKERS)]
            if not db.is_sqlite:
                live += [f"a session of {peer}" for peer in connection.scalars(_OTHER_SESSIONS)]
        if not live:
            return
        if time.monotonic() > deadline:
            raise CannotServe(
                f"The database needs schema {target}, which earlier versions cannot use, and it is "
                f"in use by {', '.join(live[:_MOST_NAMED])}. Stop every worker and API first. If "
                "that is no reelq, run `reelq migrate --force`"
            )
        time.sleep(0.5)


def require_current(db: Database) -> None:
    """Refuse to start on the schema of any other version."""
    with db.connect() as connection:
        found = _known_revision(connection)
        if found != _revisions()[0]:
            raise CannotServe(_outdated_message(found))


def require_known(db: Database) -> None:
    """Raise `CannotServe` if a later version has migrated the database."""
    with db.connect() as connection:
        _known_revision(connection)


def require_usable(db: Database) -> None:
    """Raise `DatabaseBroken` if a table or a permission is missing, as after a bad restore.

    A newer schema passes here, since a process that meets one stops by itself.
    """
    with db.connect() as connection:
        found = MigrationContext.configure(connection).get_current_revision()
        if found is None or found in _revisions()[1:]:
            raise DatabaseBroken(_outdated_message(found))
        tables = list(metadata.tables)
        present = sa.inspect(connection).get_table_names()
        missing = [f"the table {name}" for name in tables if name not in present]
        if not (missing or db.is_sqlite):
            denied = connection.scalars(_DENIED, {"tables": tables})
            missing = [f"the permission {permission}" for permission in denied]
    if missing:
        raise DatabaseBroken(
            f"The database cannot be used: reelq lacks {', '.join(missing[:_MOST_NAMED])}"
        )


def _outdated_message(found: str | None) -> str:
    state = f"is at schema {found}" if found else "has no reelq tables"
    return (
        f"The database {state}, and this reelq needs schema {_revisions()[0]}; run `reelq migrate`"
    )


def _known_revision(connection: sa.Connection) -> str | None:
    """Return the database's revision, if any. Raises `CannotServe` if it is a later version's."""
    found = MigrationContext.configure(connection).get_current_revision()
    known = _revisions()
    if found and found not in known:
        raise CannotServe(
            f"The database is at schema {found}, and this reelq knows only up to {known[0]}; "
            "install the version that the rest of the cluster runs"
        )
    return found


@cache
def _revisions() -> list[str]:
    """Return the revisions that this version knows, newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]


def _config() -> Config:
    config = Config()
    location = str(files("reelq.migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    return config
