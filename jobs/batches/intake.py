"""Gives jobs to a batch's new, changed and retried rows, a bounded number at a time."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from ...spec.batch import MAX_ROWS_A_CALL, NewRows, Outcome, Retried, RowsTaken
from ...spec.errors import InvalidRequest
from ...spec.job import Tenant, flag_of
from ..db.bulk import among, insert_many
from ..db.database import Database, Row, now
from ..db.lanes import end_of_lane
from ..db.tables import (
    WITH_JOBS,
    BatchRecord,
    RowRecord,
    batch_rows,
    jobs,
    superseded_jobs,
    uploads,
)
from ..db.texts import Texts, to_json
from ..errors import QueueFull
from ..queue import batch_counts, transitions
from ..queue.intake import new_job_id, room
from ..stats.budgets import require_budget
from ..storage.uploads import require as require_uploads
from . import control
from .changes import Change, compare, find_jobs, find_rows, tally
from .row_checks import Draft, Drafter

_RETRY_AFTER_SECONDS = 2
_UPDATE_ROW = batch_rows.update().where(batch_rows.c.identity == sa.bindparam("row"))
_UPDATE_JOB = jobs.update().where(jobs.c.id == sa.bindparam("job"))
_END_OF_JOB = sa.select(jobs.c.finished_at).where(jobs.c.id == sa.bindparam("job"))


def add_rows(
    db: Database, texts: Texts, tenant: Tenant, batch: BatchRecord, new: NewRows
) -> RowsTaken:
    """Bring the batch in line with these rows, rendering only the clips that it has not made."""
    card = control.pinned_card(db, batch)
    drafts = Drafter(db, texts, batch, card).draft_all(new)
    require_uploads(db, tenant.name, {draft.columns["input"] for draft in drafts} - {None})
    with control.changing(db, batch.id) as (connection, batch):
        control.refuse_cancelled(batch)
        changes = compare(db, connection, card, drafts, lock=True)
        fitting = _fitting(db, connection, tenant, changes)
        running = _apply(db, connection, batch, fitting, closed=False)
    for job_id in running:
        transitions.cancel(db, job_id)
    if left := len(changes) - len(fitting):
        raise _full(tenant, f"{left} of these rows did not fit; send all of them again later")
    return tally(changes, len(drafts))


def preview_rows(db: Database, texts: Texts, batch: BatchRecord, new: NewRows) -> RowsTaken:
    """What `add_rows` would answer. The rows' inputs need not have been uploaded yet."""
    control.refuse_cancelled(batch)
    card = control.pinned_card(db, batch)
    drafts = Drafter(db, texts, batch, card).draft_all(_with_true_input_kinds(db, batch, new))
    with db.connect() as connection:
        return tally(compare(db, connection, card, drafts, lock=False), len(drafts))


def retry(db: Database, texts: Texts, tenant: Tenant, batch: BatchRecord, reseed: bool) -> Retried:
    """Queue failed and cancelled rows again as they are, and flagged ones with another seed."""
    drafter = Drafter(db, texts, batch, control.pinned_card(db, batch))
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
        done = _retry_rows(db, drafter, tenant, batch, rows)
        retried, left, after = retried + done.retried, done.left, rows[-1].number
    if not retried:
        raise _full(tenant, "retry when some have started")
    with db.connect() as connection:
        later = sa.select(sa.func.count()).select_from(due.subquery())
        left += connection.execute(later, {"after": after}).scalar_one()
    return Retried(retried=retried, left=left)


def _retry_rows(
    db: Database, drafter: Drafter, tenant: Tenant, batch: BatchRecord, found: Sequence[Row]
) -> Retried:
    drafts = []
    for each in found:
        with suppress(InvalidRequest):  # The row can never run, so it stays failed.
            row = RowRecord.of(each)
            drafts.append(drafter.draft_again(row, each.request, each.request_negative))
    with control.changing(db, batch.id) as (connection, batch):
        control.refuse_cancelled(batch)
        ended = find_jobs(db, connection, [each.job_id for each in found], lock=True)
        rows = find_rows(db, connection, drafts)
        # A submission may have changed some of the rows since they were read.
        changes = [
            Change(draft, row, ended[row.job_id])
            for draft in drafts
            if (row := rows[draft.identity]).job_id in ended and row.digest == draft.digest
        ]
        fitting = _fitting(db, connection, tenant, changes)
        _apply(db, connection, batch, fitting)
    return Retried(retried=len(fitting), left=len(changes) - len(fitting))


def _fitting(
    db: Database, connection: sa.Connection, tenant: Tenant, changes: list[Change]
) -> list[Change]:
    """Those of the changes that keep the tenant within its limit on queued jobs."""
    if not all(change.reused for change in changes):
        require_budget(connection, tenant)
    if (places := room(db, connection, tenant)) is None:
        return changes
    fitting = []
    for change in changes:
        # A new job that replaces an unfinished one takes over its place.
        if not change.reused and (change.row is None or change.row.outcome):
            if places <= 0:
                continue
            places -= 1
        fitting.append(change)
    return fitting


def _apply(
    db: Database,
    connection: sa.Connection,
    batch: BatchRecord,
    changes: list[Change],
    **columns: Any,
) -> list[str]:
    """Write the changes. Returns the superseded jobs that are running, for the caller to cancel."""
    _update_reused_jobs(connection, changes)
    if kept := [change.draft for change in changes if change.keeps_job]:
        connection.execute(_UPDATE_ROW, [{"row": d.identity, "digest": d.digest} for d in kept])
    if len(kept) == len(changes):
        return []
    new = [change.draft for change in changes if not change.row]
    moved = [change for change in changes if change.row and not change.keeps_job]
    rendered_again = [change.draft for change in moved if not change.reused]
    job_ids = _insert_jobs(db, connection, batch, rendered_again + new)
    _insert_rows(db, connection, batch, new, job_ids)
    counts: dict[str, float] = {"total": len(new)}
    if moved:
        _set_jobs_aside(db, connection, moved)
        counts |= _move_rows(db, connection, moved, job_ids)
        counts["superseded"] = sum(change.supersedes for change in moved)
    db.lock(connection, "pools")
    batch_counts.count(connection, batch.id, counts, **columns)
    return [job.id for change in moved if (job := change.current) and job.status == "running"]


def _update_reused_jobs(connection: sa.Connection, changes: list[Change]) -> None:
    """Give them the request as it now reads. Each keeps its seed, which may be from reseeding."""
    updates = []
    for change in changes:
        if job := change.reused:
            fields = json.loads(change.draft.columns["request"])
            fields["seed"] = json.loads(job.request)["seed"]
            updates.append({"job": job.id, "request": to_json(fields)})
    if updates:
        connection.execute(_UPDATE_JOB, updates)


def _insert_jobs(
    db: Database, connection: sa.Connection, batch: BatchRecord, drafts: list[Draft]
) -> dict[str, str]:
    """Returns the new jobs' ids by the identity of their rows."""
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


def _insert_rows(
    db: Database,
    connection: sa.Connection,
    batch: BatchRecord,
    drafts: list[Draft],
    job_ids: dict[str, str],
) -> None:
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
        for number, draft in enumerate(drafts, batch.total)
    ]
    insert_many(db, connection, batch_rows, rows)


def _set_jobs_aside(db: Database, connection: sa.Connection, moved: list[Change]) -> None:
    """Cancel the rows' queued jobs, and remember those that have a clip or may yet get one."""
    old = {job.id: (job, change.draft) for change in moved if (job := change.current)}
    transitions.cancel_queued(connection, among(db, jobs.c.id, list(old)))
    restored = [change.reused.id for change in moved if change.reused]
    back_in_use = among(db, superseded_jobs.c.job_id, restored)
    connection.execute(superseded_jobs.delete().where(back_in_use))
    links = [
        {"job_id": job.id, "identity": draft.identity}
        for job, draft in old.values()
        if job.status in ("running", "succeeded")
    ]
    insert_many(db, connection, superseded_jobs, links)


def _move_rows(
    db: Database, connection: sa.Connection, moved: list[Change], job_ids: dict[str, str]
) -> dict[str, float]:
    """Point the rows at their new or restored jobs. Returns what that adds to the counters."""
    # Read again, since a job may have ended between the reading of its row and its locking.
    before = find_rows(db, connection, [change.draft for change in moved]).values()
    updates, after = [], []
    for change in moved:
        draft, job = change.draft, change.reused
        outcome: Outcome | None = None
        cause = None
        if job and job.output:
            cause = flag_of(job.output["checks"])
            outcome = "flagged" if cause else "succeeded"
        job_id = job.id if job else job_ids[draft.identity]
        updates.append(
            {"row": draft.identity, "job": job_id, "job_id": job_id, "digest": draft.digest}
            | {"outcome": outcome, "cause": cause}
        )
        after.append(outcome)
    connection.execute(_UPDATE_ROW.values(ended_at=_END_OF_JOB.scalar_subquery()), updates)
    return batch_counts.difference([row.outcome for row in before], after)


def _with_true_input_kinds(db: Database, batch: BatchRecord, new: NewRows) -> NewRows:
    """A client can compute the hash in an upload's id, but only guess its `image_` or `video_`."""
    hashes = [str(row["input"])[-32:] for row in new.rows if row.get("input")]
    if not hashes:
        return new
    either = [f"{kind}_{each}" for each in hashes for kind in ("image", "video")]
    query = sa.select(uploads.c.id).where(among(db, uploads.c.id, either))
    with db.connect() as connection:
        ids: Sequence[str] = connection.scalars(query.filter_by(tenant=batch.tenant)).all()
    stored = {upload[-32:]: {"input": upload} for upload in ids}
    rows = [row | stored.get(str(row.get("input"))[-32:], {}) for row in new.rows]
    return new.model_copy(update={"rows": rows})


def _full(tenant: Tenant, remedy: str) -> QueueFull:
    message = f"Tenant {tenant.name} has {tenant.max_queued} jobs queued, which is its limit"
    return QueueFull(f"{message}: {remedy}", _RETRY_AFTER_SECONDS)
