"""Fails the jobs that did not start within their `expires_after`."""

import sqlalchemy as sa

from ...spec.job import Failure
from ..db.database import Database, now
from ..db.tables import jobs
from ..queue import transitions

_EXPIRED = Failure(code="expired", message="No replica took the job within its expires_after")
_OVERDUE = (
    sa.select(jobs.c.id).where(jobs.c.start_by <= now(), jobs.c.finished_at.is_(None)).limit(1000)
)


def expire_jobs(db: Database) -> int:
    """One pass. Returns how many jobs were overdue."""
    with db.connect() as connection:
        overdue = connection.scalars(_OVERDUE).all()
    for job_id in overdue:
        with db.transaction() as connection:
            # A claim that began just in time may have started the job since.
            unstarted = (jobs.c.id == job_id) & jobs.c.start_by.is_not(None)
            transitions.fail_queued(connection, unstarted, _EXPIRED)
    return len(overdue)
