"""Bringing a database to this version's schema, and checking that it is there."""

from importlib.resources import files

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from ...spec.errors import CannotServe
from .database import Database


def upgrade(db: Database) -> str:
    """Apply the missing migrations, all or none, and return the revision. Safe to run at once."""
    config = _config()
    with db.transaction() as connection:
        if not db.is_sqlite:
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        db.lock(connection, "schema")
        _known_revision(connection)
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
    return _revisions()[0]


def require_current(db: Database) -> None:
    with db.connect() as connection:
        found = _known_revision(connection)
    if found != (head := _revisions()[0]):
        state = f"is at schema {found}" if found else "has no reelq tables"
        raise CannotServe(
            f"The database {state}, and this reelq needs schema {head}; run `reelq migrate`"
        )


def _known_revision(connection: sa.Connection) -> str | None:
    found = MigrationContext.configure(connection).get_current_revision()
    if found and found not in (known := _revisions()):
        raise CannotServe(
            f"The database is at schema {found}, and this reelq knows only up to {known[0]}; "
            "install the version that the rest of the cluster runs"
        )
    return found


def _revisions() -> list[str]:
    """Newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]


def _config() -> Config:
    config = Config()
    location = str(files("reelq.migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    return config
