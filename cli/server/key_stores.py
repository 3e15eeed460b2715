"""Where `reelq keys` works: directly on the database, or through a server's admin routes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ...client.admin import AdminClient
from ...client.installation import IS_CLIENT_ONLY
from ...spec.errors import CannotServe
from ...spec.job import Tenant
from ...spec.keys import CreatedKey, Key, Limits, NewKey
from ..output import note

if TYPE_CHECKING:
    from ...jobs.db.database import Database


class DatabaseKeys:
    """The key methods of `AdminClient`, on the database itself."""

    def __init__(self, db: "Database") -> None:
        from ...jobs.auth import keys

        self._db, self._keys = db, keys

    def create_key(self, new: NewKey) -> CreatedKey:
        return self._keys.issue(self._db, new)

    def list_keys(self) -> list[Key]:
        return self._keys.describe(self._db)

    def revoke_key(self, key: str) -> Key:
        return self._keys.revoke(self._db, key)

    def set_limits(self, tenant: str, limits: Limits) -> Tenant:
        return self._keys.set_limits(self._db, tenant, limits)


@contextlib.contextmanager
def key_store(
    url: str | None, api_key: str | None, data_dir: Path | None, *, may_be_new: bool = False
) -> Iterator[AdminClient | DatabaseKeys]:
    """Yield what manages keys: `--url`, or a database that is named or exists, or `REELQ_URL`.

    The database comes before `REELQ_URL` because a server's shell often has that too, and the first
    key can only be made on the database.
    """
    if url and data_dir:
        raise CannotServe("Give either --url or --data-dir, since they may name different queues")
    if url or (IS_CLIENT_ONLY and not data_dir):
        with AdminClient(url, api_key) as client:
            yield client
        return

    from ...jobs.db import schema
    from ...jobs.db.database import open_database
    from ...jobs.settings import load_settings

    settings = load_settings(data_dir=data_dir)
    is_named = settings.database_url or "data_dir" in settings.model_fields_set
    is_new = settings.database_url is None and not settings.sqlite_path.exists()
    may_mean_server = not is_named and os.environ.get("REELQ_URL")
    if may_mean_server and is_new:
        with AdminClient(url, api_key) as client:
            yield client
        return
    if is_new and not may_be_new:
        raise CannotServe(
            f"REELQ_DATABASE_URL is not set, and {settings.data_dir} holds no queue. Give this "
            "command the server's settings, its --data-dir or its --url"
        )
    if may_mean_server:
        note(f"Using the queue in {settings.data_dir.resolve()}. For REELQ_URL's, pass --url")
    with contextlib.closing(open_database(settings)) as db:
        if is_new:
            note(f"Starting a new queue in {settings.data_dir.resolve()}")
            schema.upgrade(db)
        schema.require_current(db)
        yield DatabaseKeys(db)
