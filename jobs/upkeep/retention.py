"""Deletes finished jobs once `REELQ_RETENTION_DAYS` have passed."""

from collections.abc import Sequence

import sqlalchemy as sa

from ..db.database import Database, now
from ..db.tables import UNFINISHED_LANES, jobs
from ..queue import transitions


def retire(db: Database, older_than_seconds: float, limit: int = 200) -> int:
    """Delete jobs that ended long ago, but none of a batch that has yet to complete."""
    old = sa.select(jobs.c.id).where(
        jobs.c.finished_at < now(-older_than_seconds), jobs.c.lane_id.not_in(UNFINISHED_LANES)
    )
    with db.connect() as connection:
        ids: Sequence[str] = connection.scalars(old.order_by(jobs.c.finished_at).limit(limit)).all()
    if ids:
        transitions.delete(db, ids)
    return len(ids)
