"""Reads batches and their rows, in the form that users see."""

import re
from collections.abc import Callable, Collection
from typing import Any

import sqlalchemy as sa

from ...spec.batch import NAME_PATTERN, Batch, BatchPage, BatchRow, Flags, Outcome, RowPage
from ...spec.errors import InvalidRequest
from ...spec.job import Failure, Job
from ...spec.jsontext import brief
from ..db.database import Database
from ..db.pages import JOB_BYTES, fitting
from ..db.tables import BatchRecord, JobRecord, RowRecord, batch_flags, batch_rows, batches, jobs
from ..errors import NotFound
from ..queue.batch_summary import REASONS, summarise


def find(db: Database, tenant: str, name: str) -> BatchRecord:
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


def flags_of(db: Database, batch: BatchRecord) -> Flags | None:
    with db.connect() as connection:
        stored = connection.scalar(sa.select(batch_flags.c.flags).filter_by(batch_id=batch.id))
    return Flags.model_validate_json(stored) if stored else None


def page(db: Database, tenant: str | None, limit: int, cursor: str | None) -> BatchPage:
    """A page of one tenant's batches, or of all tenants' if `tenant` is None."""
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


def row_page(
    db: Database,
    batch: BatchRecord,
    outcomes: Collection[Outcome],
    limit: int,
    cursor: str | None,
    show_job: Callable[[JobRecord], Job],
) -> RowPage:
    """A page of rows in the order of submission. If `outcomes` are given, only rows with one."""
    query = sa.select(batch_rows).where(batch_rows.c.batch_id == batch.id)
    if outcomes:
        query = query.where(batch_rows.c.outcome.in_(outcomes))
    if cursor is not None:
        query = query.where(batch_rows.c.number > _position(cursor))

    def with_jobs(count: int, *columns: Any) -> sa.Select[Any]:
        rows = query.order_by(batch_rows.c.number).limit(count).subquery()
        # One statement, so that a row and its job are seen at the same moment.
        both = rows.outerjoin(jobs, jobs.c.id == rows.c.job_id)
        return sa.select(*columns or (rows, jobs)).select_from(both).order_by(rows.c.number)

    with db.connect() as connection:
        limit = fitting(connection.scalars(with_jobs(limit, JOB_BYTES)), limit)
        found = connection.execute(with_jobs(limit + 1)).all()
    return RowPage(
        data=[
            _show_row(batch, RowRecord.of(row), row.id and show_job(JobRecord.of(row)))
            for row in found[:limit]
        ],
        next_cursor=str(found[limit - 1].number) if len(found) > limit else None,
    )


def _show_row(batch: BatchRecord, row: RowRecord, job: Job | None) -> BatchRow:
    status = row.outcome or (job.status if job and batch.state != "cancelled" else "cancelled")
    code = row.cause or status
    reason = (
        Failure(code=code, message=REASONS[code]) if code in REASONS else job.error if job else None
    )
    return BatchRow(
        id=row.row_id,
        output_index=row.output_index,
        number=row.number,
        status=status,
        reason=reason,
        job=job,
    )


def _position(cursor: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", cursor):
        raise InvalidRequest(f"cursor: {brief(cursor)} is not a next_cursor of this list")
    return int(cursor)
