"""Guesses which jobs will be claimed next, so that workers can read their inputs ahead."""

from typing import NamedTuple

import sqlalchemy as sa

from ...spec.job import PRIORITIES
from ...spec.upload import INPUT_NAMES
from ..db.database import Database
from ..db.lanes import is_ready
from ..db.tables import JobRecord, jobs, view_inputs
from .eta import seconds_left_in
from .scheduling import next_lanes

_MOST_JOBS = 16

_OF_A_VIEW = sa.select(view_inputs.c.upload_id).where(view_inputs.c.job_id == jobs.c.id).limit(1)
_ANY_INPUT = sa.func.coalesce(*jobs.c[INPUT_NAMES], _OF_A_VIEW.scalar_subquery())
_FIRST_OF_LANE = (
    sa.select(jobs.c.id, _ANY_INPUT.label("input"))
    .where(jobs.c.lane_id == sa.bindparam("lane"), is_ready())
    .order_by(jobs.c.place, jobs.c.id)
    .limit(sa.bindparam("count", type_=sa.Integer))
)


class _Guess(NamedTuple):
    """A queued job. These sort in the order in which the jobs are expected to start."""

    priority: int
    turn: int
    lane_order: int
    job_id: str
    has_inputs: bool


def upcoming_with_inputs(db: Database, pool: str, within: float, least: int = 1) -> list[JobRecord]:
    """Return the jobs with inputs that the pool should start within that many seconds.

    One job starts for each running job that ends, and `least` start in any case. Higher priorities
    go first, and tenants take turns.
    """
    waiting = sorted(
        next_lanes(db, pool, None, []),
        key=lambda lane: (PRIORITIES.index(lane.priority), lane.served, lane.head),
    )
    if not waiting:
        return []
    with db.connect() as connection:
        ending = [left for left in seconds_left_in(connection, pool) if left <= within]
        count = min(max(len(ending), least), _MOST_JOBS)
        guesses = []
        for lane_order, lane in enumerate(waiting[:count]):
            priority = PRIORITIES.index(lane.priority)
            first_jobs = connection.execute(_FIRST_OF_LANE, {"lane": lane.lane_id, "count": count})
            for turn, job in enumerate(first_jobs):
                guesses.append(_Guess(priority, turn, lane_order, job.id, bool(job.input)))
        ids = [guess.job_id for guess in sorted(guesses)[:count] if guess.has_inputs]
        if not ids:
            return []
        rows = connection.execute(sa.select(jobs).where(jobs.c.id.in_(ids)).order_by(jobs.c.id))
        return [JobRecord.of(row) for row in rows]
