"""Which jobs may share their steps on a replica that has `--max-batch`.

Only the job whose turn it is may join. If that one does not suit, the running jobs end without
successors, so sharing never changes the order in which jobs start.
"""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from ...spec.admission import largest_size
from ...spec.card import Capacity
from ..db.database import Database, Row
from ..db.tables import JobRecord, jobs
from ..fleet.replicas import one_is_free

SMALL_TOKENS = 2048
"""A job with more tokens than this keeps a GPU busy by itself."""
# The jobs' tokens may take this share of a replica's free memory. The rest is for their prompts.
_MEMORY_SHARE = 0.5


class Vacancy(NamedTuple):
    """What a job must be like to join those that are running."""

    pool: str
    priority: str
    most_tokens: int


def vacancy_beside(
    running: Sequence[JobRecord], paused: Sequence[JobRecord], capacity: Capacity | None
) -> Vacancy | None:
    """Return what a job must be like to share the steps of `running`, or None if none may."""
    if not all(may_share(job) for job in running):
        return None
    room = SMALL_TOKENS
    if capacity:
        taken = sum(job.need_tokens or 0 for job in (*running, *paused))
        room = min(room, int(_MEMORY_SHARE * largest_size(capacity).tokens) - taken)
    return Vacancy(running[0].pool, running[0].priority, room)


def fills(db: Database, vacancy: Vacancy, job_id: str) -> bool:
    """Return whether a queued job may take the vacancy.

    A job that a free replica could take is left to that one, where it ends sooner.
    """
    query = sa.select(*jobs.c["need_tokens", "deferrals"]).where(~one_is_free(jobs.c.pool))
    query = query.filter_by(id=job_id, pool=vacancy.pool, priority=vacancy.priority)
    with db.connect() as connection:
        job = connection.execute(query).first()
    return job is not None and may_share(job, vacancy.most_tokens)


def may_share(job: JobRecord | Row, most_tokens: int = SMALL_TOKENS) -> bool:
    """Return whether a job is small enough to share steps, and has never been deferred.

    A fault defers all jobs of a shared step. They then run alone, which shows which one caused it.
    """
    if job.deferrals:
        return False
    return job.need_tokens is not None and job.need_tokens <= most_tokens
