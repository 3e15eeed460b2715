"""Giving rows their jobs: new rows, changed rows and retries, a bounded number at a time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from ...spec.batch import MAX_ROWS_A_CALL, NewRows, Retried, RowsTaken
from ...spec.errors import InvalidRequest
from ...spec.job import Tenant
from ..db.bulk import among, insert_many
from ..db.database import Database, Row, now
from ..db.lanes import end_of_lane
from ..db.tables import WITH_JOBS, BatchRecord, batch_rows, jobs
from ..db.texts import Texts
from ..errors import QueueFull
from ..queue import batch_counts, transitions
from ..queue.intake import new_job_id, room
from ..storage import uploads
from . import control
from .row_checks import Draft, Drafter

_RETRY_AFTER_SECONDS = 2
_REPLACE = batch_rows.update().where(batch_rows.c.identity == sa.bindparam("row"))


@dataclass
class _Plan:
    new: list[Draft] = field(default_factory=list)
    replacing: list[tuple[Draft, Row]] = field(default_factory=list)
    left: int = 0
    """Drafts that do not fit under the tenant's limit."""


def add_rows(
    db: Database, texts: Texts, tenant: Tenant, batch: BatchRecord, new: NewRows
) -> RowsTaken:
    """Queue the rows that are missing or changed. Safe to repeat."""
    drafts = Drafter(texts, batch, control.pinned_card(db, batch)).draft_all(new)
    uploads.require(db, tenant.name, {draft.columns["input"] for draft in drafts} - {None})
    with control.changing(db, batch.id) as (connection, batch):
        control.refuse_cancelled(batch)
        wanted = [
            (draft, row)
            for draft, row in _with_rows(db, connection, drafts)
            if row is None or row.digest != draft.digest or row.outcome == "deleted"
        ]
        plan = _plan(wanted, room(db, connection, tenant))
        changed = sum(row.digest != draft.digest for draft, row in plan.replacing)
        running = _carry_out(db, connection, batch, plan, superseded=changed, closed=False)
    for job_id in running:
        transitions.cancel(db, job_id)
    if plan.left:
        raise _full(tenant, f"{plan.left} of these rows did not fit; send all of them again later")
    return RowsTaken(
        added=len(wanted) - changed, changed=changed, unchanged=len(drafts) - len(wanted)
    )


def retry(db: Database, texts: Texts, tenant: Tenant, batch: BatchRecord, reseed: bool) -> Retried:
    """Queue failed and cancelled rows again as they are, and flagged ones with another seed."""
    drafter = Drafter(texts, batch, control.pinned_card(db, batch))
    with control.changing(db, batch.id) as (connection, batch):
        if batch.state == "cancelled":
            control.set_state(db, connection, batch, "active")
    outcomes = ["failed", "cancelled", "flagged"] if reseed else ["failed", "cancelled"]
    due = (
        sa.select(batch_rows, jobs.c.request, jobs.c.request_negative)
        .select_from(WITH_JOBS)
        .where(batch_rows.c.batch_id == batch.id, batch_rows.c.outcome.in_(outcomes))
        .where(batch_rows.c.number > sa.bindparam("after"))
    )
    page = due.order_by(batch_rows.c.number).limit(MAX_ROWS_A_CALL)
    retried, left, after = 0, 0, -1
    while not left:
        with db.connect() as connection:
            if not (rows := connection.execute(page, {"after": after}).all()):
                return Retried(retried=retried, left=0)
        plan = _retry_rows(db, drafter, tenant, batch, rows)
        retried, left, after = retried + len(plan.replacing), plan.left, rows[-1].number
    if not retried:
        raise _full(tenant, "retry when some have started")
    with db.connect() as connection:
        later = sa.select(sa.func.count()).select_from(due.subquery())
        left += connection.execute(later, {"after": after}).scalar_one()
    return Retried(retried=retried, left=left)


def _retry_rows(
    db: Database, drafter: Drafter, tenant: Tenant, batch: BatchRecord, rows: Sequence[Row]
) -> _Plan:
    drafts = []
    for row in rows:
        with suppress(InvalidRequest):  # It can never run, so it stays failed, with that cause.
            drafts.append(drafter.draft_again(row))
    their_jobs = {row.job_id for row in rows}
    with control.changing(db, batch.id) as (connection, batch):
        control.refuse_cancelled(batch)
        untouched = [
            (draft, row)
            for draft, row in _with_rows(db, connection, drafts)
            if row and row.job_id in their_jobs
        ]
        plan = _plan(untouched, room(db, connection, tenant))
        _carry_out(db, connection, batch, plan)
    return plan


def _with_rows(
    db: Database, connection: sa.Connection, drafts: list[Draft]
) -> list[tuple[Draft, Row | None]]:
    these = among(db, batch_rows.c.identity, [draft.identity for draft in drafts])
    known = {row.identity: row for row in connection.execute(sa.select(batch_rows).where(these))}
    return [(draft, known.get(draft.identity)) for draft in drafts]


def _plan(wanted: Sequence[tuple[Draft, Row | None]], room: int | None) -> _Plan:
    plan = _Plan()
    for draft, row in wanted:
        # A row that has not ended hands its place on to its new job.
        if room is not None and (row is None or row.outcome):
            if room <= 0:
                plan.left += 1
                continue
            room -= 1
        if row is None:
            plan.new.append(draft)
        else:
            plan.replacing.append((draft, row))
    return plan


def _carry_out(
    db: Database,
    connection: sa.Connection,
    batch: BatchRecord,
    plan: _Plan,
    superseded: int = 0,
    **columns: Any,
) -> set[str]:
    """Make the plan's jobs. Returns replaced jobs that may be running, to cancel afterwards."""
    if not (plan.new or plan.replacing):
        return set()
    drafts = [*(draft for draft, _ in plan.replacing), *plan.new]
    job_ids = _insert_jobs(db, connection, batch, drafts)
    rows = [
        {
            "batch_id": batch.id,
            "number": number,
            "identity": draft.identity,
            "row_id": draft.row_id,
            "output_index": draft.output_index,
            "digest": draft.digest,
            "job_id": job_ids[draft.identity],
        }
        for number, draft in enumerate(plan.new, batch.total)
    ]
    insert_many(db, connection, batch_rows, rows)
    counts, running = (
        _replace(connection, plan.replacing, job_ids) if plan.replacing else ({}, set())
    )
    db.lock(connection, "pools")
    counts |= {"total": len(plan.new), "superseded": superseded}
    batch_counts.count(connection, batch.id, counts, **columns)
    return running


def _insert_jobs(
    db: Database, connection: sa.Connection, batch: BatchRecord, drafts: list[Draft]
) -> dict[str, str]:
    last = end_of_lane("place", sa.literal(batch.lane_id), last=True)
    moment, last_place = connection.execute(sa.select(now(), sa.func.coalesce(last, 0))).one()
    shared = {"status": "queued", "priority": "bulk", "created_at": moment}
    shared |= {"lane_id": batch.lane_id, "pool": batch.pool, "tenant": batch.tenant}
    job_ids = {draft.identity: new_job_id() for draft in drafts}
    rows = [
        {"id": job_ids[draft.identity], "place": place, **shared, **draft.columns}
        for place, draft in enumerate(drafts, last_place + 1)
    ]
    insert_many(db, connection, jobs, rows)
    return job_ids


def _replace(
    connection: sa.Connection, replacing: list[tuple[Draft, Row]], job_ids: dict[str, str]
) -> tuple[dict[str, float], set[str]]:
    """Move rows to their new jobs. Returns the change in counts, and old jobs still to cancel."""
    unfinished = {row.job_id for _, row in replacing if row.outcome is None}
    unfinished -= set(transitions.cancel_queued(connection, jobs.c.id.in_(unfinished)))
    # Read again, under lock: a job may have ended since.
    these = batch_rows.c.identity.in_([row.identity for _, row in replacing])
    outcomes = connection.scalars(sa.select(batch_rows.c.outcome).where(these).with_for_update())
    counts = batch_counts.difference(outcomes.all(), [])
    connection.execute(
        _REPLACE.values(outcome=None, cause=None, ended_at=None),
        [
            {"row": draft.identity, "digest": draft.digest, "job_id": job_ids[draft.identity]}
            for draft, _ in replacing
        ],
    )
    return counts, unfinished


def _full(tenant: Tenant, remedy: str) -> QueueFull:
    message = f"Tenant {tenant.name} has {tenant.max_queued} jobs queued, which is its limit"
    return QueueFull(f"{message}: {remedy}", _RETRY_AFTER_SECONDS)
