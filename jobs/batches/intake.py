"""Gives jobs to a batch's new, changed, retried and reseeded rows, a bounded number at a time."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import sqlalchemy as sa

from ...spec.batch import MAX_ROWS_A_CALL, NewRows, Outcome, Retried, RowsTaken
from ...spec.errors import InvalidRequest
from ...spec.job import Tenant, flag_of
from ...spec.review import Clip, Reviewed
from ...spec.upload import INPUT_NAMES, NOT_UPLOADED, inputs_of, with_inputs
from ..db.bulk import among, insert_many
from ..db.database import Database, now
from ..db.lanes import SET_ASIDE, last_place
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
from ..fleet import pins
from ..queue import batch_counts, transitions
from ..queue.intake import new_job_id, room
from ..stats.budgets import require_budget
from ..storage.uploads import require as require_uploads
from . import control
from .changes import (
    Change,
    RowJob,
    compare,
    differ_by_reseeding,
    earlier_job_ids,
    find_jobs,
    find_rows,
    tally,
)
from .row_checks import Draft, Drafter
from .selection import Selected, select_clips

_RETRY_AFTER_SECONDS = 2
UPDATE_ROW = batch_rows.update().where(batch_rows.c.identity == sa.bindparam("row"))
_UPDATE_JOB = jobs.update().where(jobs.c.id == sa.bindparam("job"))
_END_OF_JOB = sa.select(jobs.c.finished_at).where(jobs.c.id == sa.bindparam("job"))


def add_rows(
    db: Database, texts: Texts, tenant: Tenant, batch: BatchRecord, new: NewRows
) -> RowsTaken:
    """Bring the batch in line with these rows, rendering only the clips that it has not made."""
    card = control.pinned_card(db, batch)
    drafts = Drafter(db, texts, batch, card).draft_all(new)
    named = {draft.columns[name] for draft in drafts for name in INPUT_NAMES}
    require_uploads(db, tenant.name, named - {None})
    with control.changing(db, batch.id) as (connection, batch):
        control.refuse_cancelled(batch)
        changes = compare(db, connection, card, drafts, lock=True)
        fitting = _fitting(db, connection, tenant, changes)
        running = _apply(db, connection, batch, fitting, closed=False)
        if adapters := {change.draft.adapter for change in fitting if change.draft.adapter}:
            db.lock(connection, "pools")
            pins.pin_adapters(connection, batch.id, adapters)
    for job_id in running:
        transitions.cancel(db, job_id)
    if left := len(changes) - len(fitting):
        raise _full(tenant, f"{left} of these rows did not fit; send all of them again later")
    return tally(changes, len(drafts))


def preview_rows(db: Database, texts: Texts, batch: BatchRecord, new: NewRows) -> RowsTaken:
    """What `add_rows` would answer. The rows' inputs need not have been uploaded yet."""
    control.refuse_cancelled(batch)
    card = control.pinned_card(db, batch)
    drafts = Drafter(db, texts, batch, card).draft_all(_with_true_inputs(db, batch, new))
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
        sa.select(batch_rows)
        .select_from(WITH_JOBS)
        .where(batch_rows.c.batch_id == batch.id, batch_rows.c.outcome.in_(outcomes))
        .where(batch_rows.c.number > sa.bindparam("after"))
    )
    page = due.order_by(batch_rows.c.number).limit(MAX_ROWS_A_CALL)
    retried, left, after = 0, 0, -1
    while not left:
        with db.connect() as connection:
            rows = [RowRecord.of(row) for row in connection.execute(page, {"after": after})]
        if not rows:
            return Retried(retried=retried, left=0)
        done = _render_again(db, drafter, tenant, batch, rows, reseeded=["flagged"])
        retried, left, after = retried + done.retried, done.left, rows[-1].number
    if not retried:
        raise _full(tenant, "retry when some have started")
    with db.connect() as connection:
        later = sa.select(sa.func.count()).select_from(due.subquery())
        left += connection.execute(later, {"after": after}).scalar_one()
    return Retried(retried=retried, left=left)


def reseed(
    db: Database, texts: Texts, tenant: Tenant, batch: BatchRecord, clips: Sequence[Clip]
) -> Reviewed:
    """Give these rows a new job with another seed. Their clips are kept as superseded."""
    drafter = Drafter(db, texts, batch, control.pinned_card(db, batch))
    with db.connect() as connection:
        named = {each for some in select_clips(db, connection, batch, clips) for each in some}
    ended = "succeeded", "flagged", "failed", "cancelled"
    current = sorted((each.row for each in named if each.is_current), key=lambda row: row.number)
    rows = [row for row in current if row.outcome in ended]
    done = _render_again(db, drafter, tenant, batch, rows, reseeded=ended)
    if done.left:
        raise _full(tenant, f"{done.left} of these rows did not fit; reseed them again later")
    skipped = len(current) - done.retried
    return Reviewed(changed=done.retried, unchanged=len(named) - len(current), skipped=skipped)


def undo_reseeding(
    db: Database, texts: Texts, batch: BatchRecord, earlier: Sequence[Selected]
) -> None:
    """Give rows these earlier clips back, where only reseeding has set them aside."""
    card = control.pinned_card(db, batch)
    rows = {each.row: each.job_id for each in earlier}
    drafts = _draft_again(db, Drafter(db, texts, batch, card), list(rows))
    with control.changing(db, batch.id) as (connection, batch):
        found = find_jobs(
            db, connection, [*rows.values(), *(row.job_id for row in rows)], lock=True
        )
        changes = [
            Change(draft, row, found[row.job_id], old)
            for row, draft in _still_current(db, connection, drafts, found)
            if (old := found.get(rows[row]))
            and old.status == "succeeded"
            and differ_by_reseeding(old, draft, card)
        ]
        running = _apply(db, connection, batch, changes)
    for job_id in running:
        transitions.cancel(db, job_id)


def set_aside(
    db: Database, connection: sa.Connection, old: Sequence[tuple[RowJob, str]]
) -> list[str]:
    """Cancel the queued ones of these jobs, and remember those that have a clip or may get one.

    Each comes with the identity of its row. Returns the running ones, for the caller to cancel.
    """
    transitions.cancel_queued(connection, among(db, jobs.c.id, [job.id for job, _ in old]))
    links = [
        {"job_id": job.id, "identity": identity}
        for job, identity in old
        if job.status in ("running", "succeeded")
    ]
    insert_many(db, connection, superseded_jobs, links)
    return [job.id for job, _ in old if job.status == "running"]


def _render_again(
    db: Database,
    drafter: Drafter,
    tenant: Tenant,
    batch: BatchRecord,
    rows: Sequence[RowRecord],
    reseeded: Collection[str],
) -> Retried:
    """A row whose outcome is among `reseeded` gets a seed that none of its jobs has had."""
    drafts = _draft_again(db, drafter, rows)
    with control.changing(db, batch.id) as (connection, batch):
        control.refuse_cancelled(batch)
        ended = find_jobs(db, connection, [row.job_id for row in rows], lock=True)
        earlier = earlier_job_ids(db, connection, [row.identity for row in rows])
        past = find_jobs(db, connection, [*chain.from_iterable(earlier.values())], lock=False)
        changes = []
        for row, draft in _still_current(db, connection, drafts, ended):
            if row.outcome in reseeded:
                used = {past[job_id].seed for job_id in earlier[row.identity] if job_id in past}
                draft = draft.reseeded(used | {ended[row.job_id].seed})
            changes.append(Change(draft, row, ended[row.job_id]))
        fitting = _fitting(db, connection, tenant, changes)
        _apply(db, connection, batch, fitting)
    return Retried(retried=len(fitting), left=len(changes) - len(fitting))


def _draft_again(
    db: Database, drafter: Drafter, rows: Sequence[RowRecord]
) -> dict[RowRecord, Draft]:
    with db.connect() as connection:
        found = find_jobs(db, connection, [row.job_id for row in rows], lock=False)
    drafts = {}
    for row in rows:
        with suppress(InvalidRequest):  # The row can never run, so it stays as it is.
            if job := found.get(row.job_id):
                drafts[row] = drafter.draft_again(row, job.request, job.request_negative)
    return drafts


def _still_current(
    db: Database, connection: sa.Connection, drafts: dict[RowRecord, Draft], locked: Collection[str]
) -> list[tuple[RowRecord, Draft]]:
    """Leaves out the rows that a submission or a deletion has changed since they were read."""
    stored = find_rows(db, connection, [row.identity for row in drafts])
    return [
        (row, draft)
        for row, draft in drafts.items()
        if (found := stored.get(row.identity))
        and (found.job_id, found.digest) == (row.job_id, row.digest)
        and row.job_id in locked
    ]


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
    if kept := [_as_submitted(change) for change in changes if change.keeps_job]:
        connection.execute(UPDATE_ROW, kept)
    if len(kept) == len(changes):
        return []
    new = [change.draft for change in changes if not change.row]
    moved = [change for change in changes if change.row and not change.keeps_job]
    rendered_again = [change.draft for change in moved if not change.reused]
    job_ids = _insert_jobs(db, connection, batch, rendered_again + new)
    _insert_rows(db, connection, batch, new, job_ids)
    counts: dict[str, float] = {"total": len(new)}
    running = []
    if moved:
        restored = [change.reused.id for change in moved if change.reused]
        connection.execute(
            superseded_jobs.delete().where(among(db, superseded_jobs.c.job_id, restored))
        )
        old = [(change.current, change.draft.identity) for change in moved if change.current]
        running = set_aside(db, connection, old)
        counts |= _move_rows(db, connection, moved, job_ids)
        counts["superseded"] = sum(change.supersedes for change in moved)
    db.lock(connection, "pools")
    batch_counts.count(connection, batch.id, counts, **columns)
    return running


def _as_submitted(change: Change) -> dict[str, Any]:
    """The values for `UPDATE_ROW` that say how the row now reads."""
    draft, sources = change.draft, change.draft.sources
    if change.row and change.keeps_job:  # An older client sends no sources.
        sources = sources or change.row.sources
    return {"row": draft.identity, "digest": draft.digest, "sources": sources}


def _update_reused_jobs(connection: sa.Connection, changes: list[Change]) -> None:
    """Give them the request as it now reads. Each keeps its seed, which may be from reseeding."""
    updates = []
    for change in changes:
        if job := change.reused:
            fields = json.loads(change.draft.columns["request"])
            fields["seed"] = job.seed
            updates.append({"job": job.id, "request": to_json(fields)})
    if updates:
        connection.execute(_UPDATE_JOB, updates)


def _insert_jobs(
    db: Database, connection: sa.Connection, batch: BatchRecord, drafts: list[Draft]
) -> dict[str, str]:
    """Returns the new jobs' ids by the identity of their rows."""
    moment, last = connection.execute(sa.select(now(), last_place(sa.literal(batch.lane_id)))).one()
    shared = {"status": "queued", "priority": "bulk", "created_at": moment}
    shared |= {"lane_id": batch.lane_id, "pool": batch.pool, "tenant": batch.tenant}
    job_ids = {draft.identity: new_job_id() for draft in drafts}
    rows = [
        {
            "id": job_ids[draft.identity],
            "place": place - SET_ASIDE if draft.columns["upsampling"] else place,
            **shared,
            **draft.columns,
        }
        for place, draft in enumerate(drafts, last + 1)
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
            "sources": draft.sources,
        }
        for number, draft in enumerate(drafts, batch.total)
    ]
    insert_many(db, connection, batch_rows, rows)


def _move_rows(
    db: Database, connection: sa.Connection, moved: list[Change], job_ids: dict[str, str]
) -> dict[str, float]:
    """Point the rows at their new or restored jobs. Returns what that adds to the counters."""
    # Read again, since a job may have ended between the reading of its row and its locking.
    before = find_rows(db, connection, [change.draft.identity for change in moved]).values()
    updates, after = [], []
    for change in moved:
        draft, job = change.draft, change.reused
        outcome: Outcome | None = None
        cause = None
        if job:
            cause = flag_of(job.output["checks"]) if job.output else None
            outcome = "flagged" if cause else "succeeded"
        job_id = job.id if job else job_ids[draft.identity]
        updates.append(
            _as_submitted(change)
            | {"job": job_id, "job_id": job_id, "outcome": outcome, "cause": cause}
        )
        after.append(outcome)
    connection.execute(UPDATE_ROW.values(ended_at=_END_OF_JOB.scalar_subquery()), updates)
    return batch_counts.difference([row.outcome for row in before], after)


def _with_true_inputs(db: Database, batch: BatchRecord, new: NewRows) -> NewRows:
    """Fill in what a client cannot know of an input that it has not uploaded.

    It can compute the hash in a file's id, but only guess its `image_` or `video_`. Of a URL it
    knows neither, so one that the batch has fetched before is taken to give the same file.
    """
    named = [(row, each) for row in new.rows for each in inputs_of(row).values()]
    if not named:
        return new
    either = [f"{kind}_{each[-32:]}" for _, each in named for kind in ("image", "video")]
    by_hash = sa.select(uploads.c.id).where(among(db, uploads.c.id, either))
    unfetched = [to_json(row.get("sources")) for row, each in named if each.endswith(NOT_UPLOADED)]
    by_source = sa.select(batch_rows.c.sources, *jobs.c[INPUT_NAMES]).select_from(WITH_JOBS)
    by_source = by_source.where(
        batch_rows.c.batch_id == batch.id, among(db, batch_rows.c.sources, unfetched)
    )
    with db.connect() as connection:
        ids: Sequence[str] = connection.scalars(by_hash.filter_by(tenant=batch.tenant)).all()
        known = {upload[-32:]: upload for upload in ids}
        earlier = connection.execute(by_source).mappings() if unfetched else ()
        fetched = {(each["sources"], name): each[name] for each in earlier for name in INPUT_NAMES}

    def with_input(row: dict[str, Any]) -> dict[str, Any]:
        true = {
            name: fetched.get((to_json(row.get("sources")), name))
            if each.endswith(NOT_UPLOADED)
            else known.get(each[-32:])
            for name, each in inputs_of(row).items()
        }
        return with_inputs(row, {name: upload for name, upload in true.items() if upload})

    return new.model_copy(update={"rows": [with_input(row) for row in new.rows]})


def _full(tenant: Tenant, remedy: str) -> QueueFull:
    message = f"Tenant {tenant.name} has {tenant.max_queued} jobs queued, which is its limit"
    return QueueFull(f"{message}: {remedy}", _RETRY_AFTER_SECONDS)
