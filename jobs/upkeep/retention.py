"""Deletes jobs and their clips once `REELQ_RETENTION_DAYS` have passed.

A single job's time counts from its own end. The jobs of a batch, superseded ones included, all
count from the batch's completion, so that a completed batch can be exported whole.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

import sqlalchemy as sa

from ...spec.job import Job
from ..batches import control
from ..db.database import Database, now
from ..db.tables import HELD, NOT_EXPIRED, batches, jobs, lanes
from ..errors import NotFound
from ..queue import transitions

_CUTOFF = now(-sa.bindparam("age", type_=sa.Double))
_FIRST_END = (
    sa.select(jobs.c.finished_at)
    .where(jobs.c.lane_id == lanes.c.id, jobs.c.finished_at.is_not(None))
    .order_by(jobs.c.finished_at)
    .limit(1)
    .scalar_subquery()
)
# The empty name is a literal, because a prepared plan could not use the partial index otherwise.
_SINGLE_JOB_LANES_DUE = sa.select(lanes.c.id).where(
    lanes.c.batch == sa.literal_column("''"), _FIRST_END < _CUTOFF
)
_BATCHES_DUE = sa.select(batches.c.id).where(NOT_EXPIRED, batches.c.completed_at < _CUTOFF, ~HELD)


def retire(db: Database, older_than_seconds: float, limit: int = 200) -> int:
    """Delete up to `limit` expired single jobs and as many jobs of batches. Returns how many."""
    age = {"age": older_than_seconds}
    with db.connect() as connection:
        lane_ids: Sequence[int] = connection.scalars(_SINGLE_JOB_LANES_DUE, age).all()
        oldest = _BATCHES_DUE.order_by(batches.c.completed_at).limit(limit)
        batch_ids: Sequence[int] = connection.scalars(oldest, age).all()
    singles = of_batches = 0
    for lane_id in lane_ids:
        if singles < limit:
            singles += _retire_single_jobs(db, lane_id, age, limit - singles)
    for batch_id in batch_ids:
        if of_batches < limit:
            with suppress(NotFound):  # Its owner has deleted it meanwhile.
                of_batches += _retire_batch(db, batch_id, age, limit - of_batches)
    return singles + of_batches


def expires_at(db: Database, job: Job, retention_days: float | None) -> datetime | None:
    """Return when retention may delete the job, or None until it and its batch have ended."""
    start = job.finished_at
    if not (retention_days and start):
        return None
    if job.priority == "bulk":
        query = sa.select(batches.c.completed_at).join(jobs, jobs.c.lane_id == batches.c.lane_id)
        with db.connect() as connection:
            if batch := connection.execute(query.where(jobs.c.id == job.id)).first():
                start = batch.completed_at
    return start + timedelta(days=retention_days) if start else None


def _retire_single_jobs(db: Database, lane_id: int, age: dict[str, float], limit: int) -> int:
    with db.connect() as connection:
        old = _ended_jobs(lane_id, limit).where(jobs.c.finished_at < _CUTOFF)
        job_ids: Sequence[str] = connection.scalars(old, age).all()
    transitions.delete(db, job_ids)
    return len(job_ids)


def _retire_batch(db: Database, batch_id: int, age: dict[str, float], limit: int) -> int:
    with control.changing(db, batch_id) as (connection, batch):
        # A submission or an export may have begun since the batch was found to be due.
        if not connection.scalar(_BATCHES_DUE.where(batches.c.id == batch_id), age):
            return 0
        job_ids: Sequence[str] = connection.scalars(_ended_jobs(batch.lane_id, limit)).all()
        transitions.delete_within(connection, job_ids)
        if len(job_ids) < limit:
            connection.execute(batches.update().filter_by(id=batch_id).values(expired=True))
    return len(job_ids)


def _ended_jobs(lane_id: int, limit: int) -> sa.Select[str]:
    ended = sa.select(jobs.c.id).where(jobs.c.lane_id == lane_id, jobs.c.finished_at.is_not(None))
    return ended.order_by(jobs.c.finished_at).limit(limit)
