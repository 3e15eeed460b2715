"""Checks that every process uses the same store, by a marker object that the database names."""

import io
import secrets

import sqlalchemy as sa

from ...spec.errors import CannotServe
from ..db.database import Database, Row
from ..db.tables import installation
from ..errors import DatabaseBroken
from .store import Store


def adopt_store(db: Database, store: Store, *, force: bool = False) -> None:
    """Write the marker to the API's store. Refuses if the database's clips are in another."""
    marker, location = _read(db)
    if force or location in (None, store.location):
        changes = {"store": store.location}
        if location not in (None, store.location):
            # The old store keeps its marker, which must no longer let a worker in.
            changes["id"] = secrets.token_hex(8)
            marker = _marker(changes["id"])
        store.create()
        if not store.exists(marker):
            _write_marker(store, marker)
        with db.connect() as connection:
            connection.execute(installation.update().values(changes))
    elif not store.exists(marker):
        raise CannotServe(
            f"This database's clips are in {location}, not in {store.location}. Set "
            "REELQ_STORAGE_URL and the AWS_* variables to match or, if the clips have moved, run "
            "`reelq migrate --adopt-store`"
        )


def shares_store(db: Database, store: Store) -> bool:
    """Refuse a worker's store unless it is the API's. Returns False if no API has started yet."""
    marker, location = _read(db)
    if location is None:
        return False
    if not store.exists(marker):
        raise CannotServe(
            f"The API reads clips from {location}, and this worker's store, {store.location}, is "
            "not the same one. Give it the API's REELQ_STORAGE_URL and AWS_* variables"
        )
    return True


def is_marked(db: Database, store: Store) -> bool:
    """Return whether the store holds this database's marker."""
    marker, _ = _read(db)
    return store.exists(marker)


def url_secret(db: Database) -> bytes:
    """Return the secret with which links to a folder's files are signed."""
    secret: str = _installation(db).url_secret
    return secret.encode()


def _read(db: Database) -> tuple[str, str | None]:
    """Return the marker's key, and the store's location if an API has recorded one."""
    row = _installation(db)
    return _marker(row.id), row.store


def _installation(db: Database) -> Row:
    with db.connect() as connection:
        if row := connection.execute(sa.select(installation)).first():
            return row
    raise DatabaseBroken("The database's table installation is empty; finish restoring it")


def _marker(installation_id: str) -> str:
    return f"installations/{installation_id}"


def _write_marker(store: Store, marker: str) -> None:
    note = b"reelq's workers look for this file to know that they share the API's store.\n"
    store.put(marker, io.BytesIO(note), "text/plain")
