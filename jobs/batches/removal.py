"""Prunes rows from a batch, which keeps their clips, and deletes a whole batch, which does not."""

from functools import partial

import sqlalchemy as sa

from ...spec.review import Clips, Reviewed
from ..db.database import Database
from ..db.tables import HELD, BatchRecord, batch_rows, batches, clips, has_status, jobs
from ..errors import Conflict
from ..queue import batch_counts, transitions
from ..queue.new_jobs import new_job_id
from . import control
from .applying import UPDATE_ROW
from .clips import cancel_running, clips_of, find_rows, set_aside
from .selection import select_all

# A batch is deleted in transactions of at most this size.
JOBS_A_DELETION = 500
ROWS_A_DELETION = 5000


def prune(db: Database, batch: BatchRecord, named: Clips) -> Reviewed:
    """Take rows out of a batch. Each stays as a marker with no job, so that exports learn of it.

    Its clip is kept as a superseded one is, and comes back if the row is sent again.
    """
    with control.changing(db, batch.id) as (connection, batch):
        selected = {clip.row for clip in select_all(db, connection, batch, named)}
        rows = [row for row in selected if row.outcome != "pruned"]
        known = clips_of(db, connection, rows, lock=True)
        current_clips = []
        for row in rows:
            if clip := known[row.identity].current:
                current_clips.append((row, clip))
        running = set_aside(db, connection, current_clips)
        # The rows are read again, since a job may have ended just before it was locked.
        before = [row.outcome for row in find_rows(db, connection, known).values()]
        if rows:
            marks = [{"row": row.identity, "job_id": new_job_id()} for row in rows]
            connection.execute(UPDATE_ROW.values(outcome="pruned", cause=None), marks)
            counts = batch_counts.difference(before, ["pruned"] * len(before))
            batch_counts.count(connection, batch.id, counts)
    cancel_running(db, running)
    return Reviewed(changed=len(rows), unchanged=len(selected) - len(rows))


def delete(db: Database, batch: BatchRecord) -> None:
    """Delete the batch in short steps. If it is cut short, a cancelled batch remains."""
    with db.connect() as connection:
        if connection.scalar(sa.select(batches.c.id).where(batches.c.id == batch.id, HELD)):
            raise Conflict(
                f"Batch {batch.name} is being exported; delete it when that has ended. The hold "
                "of an export that was killed ends within a minute"
            )
    while db.reserve.lend_to(partial(_delete_some, db, batch.id)):
        pass


def _delete_some(db: Database, batch_id: int) -> bool:
    """Delete some jobs, or else some rows, or else the batch. Returns whether more is left."""
    with control.changing(db, batch_id) as (connection, batch):
        this_batch = batches.c.id == batch_id
        if batch.state != "cancelled" or batch.webhook_url:
            control.set_state(db, connection, batch, "cancelled")
            connection.execute(batches.update().where(this_batch).values(webhook_url=None))
            return True
        for state in has_status("running"), has_status("queued"), jobs.c.finished_at.is_not(None):
            of_batch = sa.select(jobs.c.id).where(jobs.c.lane_id == batch.lane_id, state)
            if job_ids := connection.scalars(of_batch.limit(JOBS_A_DELETION)).all():
                transitions.delete_within(connection, job_ids, keep_clips=False)
                return True
        if not batch.total:
            connection.execute(batches.delete().where(this_batch))
            return False
        left = max(batch.total - ROWS_A_DELETION, 0)
        last_rows = (batch_rows.c.batch_id == batch_id) & (batch_rows.c.number >= left)
        their_clips = clips.c.identity.in_(sa.select(batch_rows.c.identity).where(last_rows))
        connection.execute(clips.delete().where(their_clips))
        outcomes = connection.scalars(
            batch_rows.delete().where(last_rows).returning(batch_rows.c.outcome)
        )
        counts = batch_counts.difference(outcomes.all(), []) | {"total": left - batch.total}
        batch_counts.count(connection, batch_id, counts, closed=True)
        return True
