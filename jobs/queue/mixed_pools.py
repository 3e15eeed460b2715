"""Reads the replicas and the waiting jobs of a pool with several layouts, for `dispatch`."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import sqlalchemy as sa

from ...spec.admission import Size, fits, size_limit
from ...spec.job import PRIORITIES
from ..db.database import Database, Row, now
from ..db.lanes import head_of
from ..db.tables import has_status, jobs, replica_pools, replicas
from ..fleet.dispatch import CROWD, Candidate, Waiting, jobs_for
from ..fleet.pace import LayoutPaces
from ..fleet.pools import parse_card
from ..fleet.replicas import IN_POOLS, IS_RESPONSIVE, ReplicaInfo, parse_capacity
from .transitions import may_be_paused

_RESPONSIVE = (
    sa.select(*replicas.c["id", "layout", "gpus", "state", "home", "capacity"])
    .select_from(IN_POOLS)
    .where(replica_pools.c.pool == sa.bindparam("pool"), IS_RESPONSIVE)
)
_RUNNING = sa.select(
    *jobs.c["replica_id", "pool", "priority", "deferrals", "work", "step", "steps"]
).where(has_status("running"), jobs.c.replica_id.in_(sa.bindparam("replicas", expanding=True)))


def _first_of_lane() -> sa.Select[Any]:
    """Return a query for a lane's first `CROWD` jobs, with the time since when each has waited."""
    head = head_of(sa.bindparam("lane"))
    job = head.selected_columns.id.table.c
    # A job that has run before has waited only since then.
    since = sa.func.coalesce(job.busy_until, job.created_at).label("since")
    columns = job[
        "id", "lane_id", "priority", "work", "step", "steps", "need_tokens", "need_pixels"
    ]
    return head.with_only_columns(*columns, since, now().label("now")).limit(CROWD)


_FIRST_OF_LANE = _first_of_lane()


def offers(
    db: Database, replica: ReplicaInfo, pool: Row, lanes: Sequence[Row], *, idle: bool
) -> dict[int, str | None]:
    """Return the lanes from which the replica may claim now.

    Each lane's id maps to the job to take, or to None for its oldest. `lanes` have waiting jobs,
    and are in the order of their turns.
    """
    with db.connect() as connection:
        fleet = _Fleet(connection, pool, replica)
        others = fleet.others(connection)
        offered: dict[int, str | None] = {}
        contested: list[Row] = []
        for priority in PRIORITIES:
            lane_ids = [lane.lane_id for lane in lanes if lane.priority == priority]
            found = None
            if priority == "interactive" or any(other.idle for other in others):
                found = _in_turn(connection, lane_ids)
            if found is None:  # No other replica competes for them, or there are enough for all.
                offered |= dict.fromkeys(lane_ids)
            else:
                contested += found
    lane_of = {job.id: job.lane_id for job in contested}
    asking = Candidate(replica.id, replica.gpus, idle)
    for job in jobs_for(asking, others, [fleet.waiting(job) for job in contested]):
        offered.setdefault(lane_of[job.id], job.id)
    return offered


def _in_turn(connection: sa.Connection, lane_ids: Sequence[int]) -> list[Row] | None:
    """Return the lanes' jobs as the lanes would take turns, or None from `CROWD` jobs on."""
    by_lane: list[Sequence[Row]] = []
    count = 0
    for lane_id in lane_ids:
        by_lane.append(connection.execute(_FIRST_OF_LANE, {"lane": lane_id}).all())
        count += len(by_lane[-1])
        if count >= CROWD:
            return None
    return [job for one_round in zip_longest(*by_lane) for job in one_round if job is not None]


class _Fleet:
    """The replica that asks, and the pool's other responsive replicas."""

    def __init__(self, connection: sa.Connection, pool: Row, asking: ReplicaInfo) -> None:
        self._pool, self._paces = pool.name, LayoutPaces(connection, pool)
        rows = connection.execute(_RESPONSIVE, {"pool": pool.name})
        self._others = [row for row in rows if row.id != asking.id]
        largest = parse_card(pool.card).capacity
        self._limits: list[tuple[Row | ReplicaInfo, Size | None]] = [
            (asking, size_limit(asking.capacity, largest)),
            *((row, size_limit(parse_capacity(row.capacity), largest)) for row in self._others),
        ]

    def others(self, connection: sa.Connection) -> list[Candidate]:
        """Return the other replicas that a job could be left to."""
        running = connection.execute(_RUNNING, {"replicas": [row.id for row in self._others]}).all()
        candidates = []
        for row in self._others:
            # A job that has taken its last step leaves the GPUs in a moment.
            held = [job for job in running if job.replica_id == row.id and job.step != job.steps]
            if row.home != self._pool and any(job.pool != self._pool for job in held):
                continue  # It may go on with a pool that it prefers for as long as that has work.
            blocking = [self._seconds_left(job, row) for job in held if not may_be_paused(job)]
            if blocking:
                free_in = sum(blocking)
            else:  # It can pause its jobs after their current step, which is half done on average.
                free_in = sum(self._seconds(job, row) / (2 * (job.steps or 1)) for job in held)
            idle = row.state != "busy" and not held
            candidates.append(Candidate(row.id, row.gpus, idle, free_in))
        return candidates

    def waiting(self, job: Row) -> Waiting:
        """Describe a job for `dispatch`, with its time on each replica that can hold it."""
        size = Size(job.need_tokens or 0, job.need_pixels or 0)
        seconds = {}
        for replica, limit in self._limits:
            if limit is None or fits(size, limit):
                seconds[replica.id] = self._seconds_left(job, replica)
        return Waiting(job.id, job.priority, seconds, (job.now - job.since).total_seconds())

    def _seconds(self, job: Row, replica: Row | ReplicaInfo) -> float:
        return self._paces.seconds(job.work, replica.layout, replica.gpus)

    def _seconds_left(self, job: Row, replica: Row | ReplicaInfo) -> float:
        # Decoding counts as one more step.
        done: float = job.step / (job.steps + 1) if job.steps else 0
        return self._seconds(job, replica) * (1 - done)
