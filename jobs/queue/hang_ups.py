"""Cancels the jobs of `/v1/videos/sync` and the like when their caller is gone.

The API that holds the caller's connection renews `awaited_until`. If it dies, upkeep in another
process cancels the job, since nobody could receive the clip.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from ..db.database import Database, now
from ..db.tables import jobs
from . import transitions

_AWAITED = sa.select(jobs.c.id).where(
    jobs.c.awaited_until.is_not(None), jobs.c.finished_at.is_(None)
)


def renew(db: Database, job_ids: Sequence[str], seconds: float) -> Sequence[str]:
    """Keep these jobs alive for `seconds` more, and return those that have not yet ended."""
    update = jobs.update().where(jobs.c.id.in_(job_ids), jobs.c.finished_at.is_(None))
    # A job that is meant to outlive its caller has no such time, and must not get one.
    until = sa.case((jobs.c.awaited_until.is_not(None), now(seconds)))
    update = update.values(awaited_until=until)
    with db.connect() as connection:
        return connection.scalars(update.returning(jobs.c.id)).all()


def cancel_abandoned(db: Database, *, no_api_runs: bool = False) -> list[str]:
    """Cancel the jobs that nobody waits for any more, and return their ids.

    With `no_api_runs`, that is every awaited job, whether or not its time has run out.
    """
    abandoned = _AWAITED if no_api_runs else _AWAITED.where(jobs.c.awaited_until < now())
    with db.connect() as connection:
        ids = connection.scalars(abandoned).all()
    cancelled = []
    for job_id in ids:
        if transitions.cancel(db, job_id, transitions.HUNG_UP):
            cancelled.append(job_id)
    return cancelled
