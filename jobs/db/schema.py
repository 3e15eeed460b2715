"""Migrates a database to this version's schema, and checks that the schema can be used."""

import logging
from functools import cache
from importlib.resources import files

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from ...spec.errors import CannotServe
from ..errors import DatabaseBroken
from .database import Database, now
from .tables import metadata, replicas

log = logging.getLogger(__name__)

_DENIED = sa.text(
    "SELECT privilege || ' on ' || name FROM unnest(CAST(:tables AS text[])) AS name, "
    "unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS privilege "
    "WHERE NOT has_table_privilege(name, privilege)"
)
# Every schema since the first has these two columns.
_LIVE_WORKERS = sa.select(replicas.c.worker).where(replicas.c.live_until > now()).distinct()
_MOST_NAMED = 5


def upgrade(db: Database, revision: str | None = None) -> str:
    """Apply the migrations up to `revision` or the newest in one transaction, and return that.

    Several processes may call this at the same time.
    """
    target = revision or _revisions()[0]
    with db.connect() as connection:
        found = _known_revision(connection)
        if found == target:
            return target
        running = connection.scalars(_LIVE_WORKERS).all() if found else []
        if running:
            log.warning(
                "Workers of the earlier version may still be running (%s). They cannot use the new "
                "schema, so restart them and every API now; see the guide on upgrading",
                ", ".join(running[:_MOST_NAMED]),
            )
    with db.transaction(deadline=False) as connection:
        db.lock(connection, "schema")
        _known_revision(connection)  # A later version may have migrated while we waited.
        config = _config()
        config.attributes["connection"] = connection
        command.upgrade(config, target)
    return target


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
