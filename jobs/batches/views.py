"""Reads batches, in the form that users see."""

import re

import sqlalchemy as sa

from ...spec.batch import NAME_PATTERN, Batch, BatchPage, Flags
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ..db.database import Database
from ..db.tables import BatchRecord, batch_flags, batches
from ..errors import NotFound
from ..queue.batch_summary import summarise


def find(db: Database, tenant: str, name: str) -> BatchRecord:
    """Return the tenant's batch of this name, or raise `NotFound`."""
    if re.fullmatch(NAME_PATTERN, name):
        with db.connect() as connection:
            query = sa.select(batches).filter_by(tenant=tenant, name=name)
            if batch := connection.execute(query).first():
                return BatchRecord.of(batch)
    raise NotFound(f"There is no batch {brief(name)}; `reelq batch list` shows yours")


def find_and_show(db: Database, tenant: str, name: str) -> Batch:
    batch = find(db, tenant, name)
    with db.connect() as connection:
        return summarise(connection, batch)


def flags_of(db: Database, batch: BatchRecord, finished: bool) -> Flags | None:
    """Return the batch's flags, or with `finished` those of its last finished submission."""
    flags = batch_flags.c.flags
    wanted = sa.func.coalesce(batch_flags.c.earlier, flags) if finished else flags
    with db.connect() as connection:
        stored = connection.scalar(sa.select(wanted).where(batch_flags.c.batch_id == batch.id))
    if stored in (None, "null"):
        return None
    return Flags.model_validate_json(str(stored))


def page(db: Database, tenant: str | None, limit: int, cursor: str | None) -> BatchPage:
    """Return a page of one tenant's batches, or of all tenants' if `tenant` is None."""
    query = sa.select(batches).order_by(batches.c.id.desc()).limit(limit + 1)
    if tenant is not None:
        query = query.where(batches.c.tenant == tenant)
    if cursor is not None:
        query = query.where(batches.c.id < _position(cursor))
    with db.connect() as connection:
        found = [BatchRecord.of(batch) for batch in connection.execute(query)]
        return BatchPage(
            data=[summarise(connection, batch) for batch in found[:limit]],
            next_cursor=str(found[limit - 1].id) if len(found) > limit else None,
        )


def _position(cursor: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", cursor):
        raise InvalidRequest(f"cursor: {brief(cursor)} is not a next_cursor of this list")
    return int(cursor)
