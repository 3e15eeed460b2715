"""Writes changes to a batch's rows, jobs, clips and counters, inside the caller's transaction."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from ...spec.batch import Outcome
from ...spec.job import flag_of
from ..db.bulk import insert_many
from ..db.database import Database, now
from ..db.lanes import last_place
from ..db.tables import BatchRecord, batch_rows, jobs, view_inputs
from ..queue import batch_counts
from ..queue.new_jobs import NewJob
from . import attachments, clips
from .changes import Change
from .clips import KnownClip

UPDATE_ROW = batch_rows.update().where(batch_rows.c.identity == sa.bindparam("row"))
"""Updates the row whose identity is the parameter `row`."""
_UPDATE_JOB = jobs.update().where(jobs.c.id == sa.bindparam("job"))
_END_OF_JOB = sa.select(jobs.c.finished_at).where(jobs.c.id == sa.bindparam("job"))


def apply(
    db: Database,
    connection: sa.Connection,
    batch: BatchRecord,
    changes: Sequence[Change],
    **columns: Any,
) -> list[str]:
    """Write the changes, and set these `columns` of the batch if a row gets another job.

    Returns the superseded jobs that are running, for the caller to cancel.
    """
    _update_reused_jobs(connection, changes)
    kept = [_as_submitted(change) for change in changes if change.keeps_job]
    if kept:
        connection.execute(UPDATE_ROW, kept)
    reused = {
        change.after.job_id: change.draft.attachments
        for change in changes
        if change.after and not change.renders
    }
    attachments.keep(db, connection, reused)
    if len(kept) == len(changes):
        return []
    new = [change for change in changes if not change.row]
    moved = [change for change in changes if change.row and not change.keeps_job]
    to_render = [change for change in moved + new if change.renders]
    job_ids = _insert_jobs(db, connection, batch, to_render)
    _insert_rows(db, connection, batch, new, job_ids)
    with_files = [change.draft for change in to_render if change.draft.attachments]
    attachments.keep(
        db, connection, {job_ids[draft.identity]: draft.attachments for draft in with_files}
    )
    counts: dict[str, float] = {"total": len(new)}
    running = []
    if moved:
        running = _move_clips(db, connection, moved, job_ids)
        counts |= _move_rows(db, connection, moved, job_ids)
        counts["superseded"] = len([change for change in moved if change.supersedes])
    db.lock(connection, "pools")
    batch_counts.count(connection, batch.id, counts, **columns)
    return running


def _as_submitted(change: Change) -> dict[str, Any]:
    """Return the values for `UPDATE_ROW` that record how the row was last submitted."""
    draft = change.draft
    sources = draft.sources
    if sources is None and change.row and change.keeps_job:  # A call need not repeat the sources.
        sources = change.row.sources
    return {
        "row": draft.identity,
        "digest": draft.digest,
        "sources": sources,
        "group_name": draft.group_name,
        "attachments": draft.attachments,
    }


def _update_reused_jobs(connection: sa.Connection, changes: Sequence[Change]) -> None:
    """Store the newly submitted request on jobs that are kept or restored.

    Each keeps its seed, which may be from reseeding.
    """
    updates = []
    for change in changes:
        if not change.renders and change.after and change.after.seed is not None:
            request = change.draft.with_seed(change.after.seed).request.document
            updates.append({"job": change.after.job_id, "request": request})
    if updates:
        connection.execute(_UPDATE_JOB, updates)


def _insert_jobs(
    db: Database, connection: sa.Connection, batch: BatchRecord, changes: Sequence[Change]
) -> dict[str, str]:
    """Queue a job for each change. Returns their ids by the identity of their rows."""
    moment, last = connection.execute(sa.select(now(), last_place(sa.literal(batch.lane_id)))).one()
    job_ids, rows, of_views = {}, [], []
    for place, change in enumerate(changes, last + 1):
        draft = change.draft
        job = NewJob(
            pool=batch.pool,
            priority="bulk",
            tenant=batch.tenant,
            request=draft.request,
            forecast=draft.forecast,
            upsampling_key=draft.upsampling_key,
        )
        # A clip that is rendered again keeps the prompt that was written for it.
        if change.after and change.after.upsampled:
            job.upsampled_prompt, job.upsampled_by = change.after.upsampled
        if change.after and change.after is change.before and change.after.status:
            job.retry_of = change.after.job_id
        job_ids[draft.identity] = job.id
        rows.append(
            job.columns() | {"lane_id": batch.lane_id, "place": place, "created_at": moment}
        )
        of_views += job.view_inputs()
    insert_many(db, connection, jobs, rows)
    insert_many(db, connection, view_inputs, of_views)
    return job_ids


def _insert_rows(
    db: Database,
    connection: sa.Connection,
    batch: BatchRecord,
    new: Sequence[Change],
    job_ids: dict[str, str],
) -> None:
    drafts = [change.draft for change in new]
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
            "group_name": draft.group_name,
            "attachments": draft.attachments,
        }
        for number, draft in enumerate(drafts, batch.total)
    ]
    insert_many(db, connection, batch_rows, rows)


def _move_clips(
    db: Database, connection: sa.Connection, moved: Sequence[Change], job_ids: dict[str, str]
) -> list[str]:
    """Set aside the clips that rows give up, and link the others to their new jobs."""
    replaced, reseeded, rendered_again = [], [], {}
    for change in moved:
        assert change.row
        if change.before and change.before is not change.after:
            replaced.append((change.row, change.before))
        if change.renders and change.after:
            rendered_again[change.after.id] = job_ids[change.row.identity]
        elif change.renders and change.draft.is_reseeded:
            reseeded.append((change.row, job_ids[change.row.identity]))
    running = clips.set_aside(db, connection, replaced)
    clips.reassign(connection, rendered_again)
    # The entry keeps the new seed even if the job is cancelled before it has made the clip.
    clips.add_entries(db, connection, reseeded)
    return running


def _move_rows(
    db: Database, connection: sa.Connection, moved: Sequence[Change], job_ids: dict[str, str]
) -> dict[str, float]:
    """Point the rows at their new or restored jobs. Returns what that adds to the counters."""
    # The rows are read again, since a job may have ended just before it was locked.
    before = clips.find_rows(db, connection, [change.draft.identity for change in moved]).values()
    updates: list[dict[str, Any]] = []
    for change in moved:
        if change.after and not change.renders:
            job_id = change.after.job_id
            outcome, cause = _ending_of(change.after)
        else:
            job_id = job_ids[change.draft.identity]
            outcome, cause = None, None
        job = {"job": job_id, "job_id": job_id, "outcome": outcome, "cause": cause}
        updates.append(_as_submitted(change) | job)
    connection.execute(UPDATE_ROW.values(ended_at=_END_OF_JOB.scalar_subquery()), updates)
    after = [update["outcome"] for update in updates]
    return batch_counts.difference([row.outcome for row in before], after)


def _ending_of(restored: KnownClip) -> tuple[Outcome, str | None]:
    """Return the outcome and cause of a row that gets this clip back."""
    if restored.status is None:
        return "deleted", None
    flag = flag_of(restored.output["checks"]) if restored.output else None
    if flag:
        return "flagged", flag
    return "succeeded", None
