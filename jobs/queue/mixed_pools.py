"""Reads the replicas and the waiting jobs of a pool with several layouts, for `dispatch`."""

from collections.abc import Sequence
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
from ..fleet.replicas import IN_POOLS, IS_AT_HAND, ReplicaInfo, parse_capacity
from .transitions import may_be_paused

_AT_HAND = (
    sa.select(*replicas.c["id", "layout", "gpus", "state", "home", "capacity"])
    .select_from(IN_POOLS)
    .where(replica_pools.c.pool == sa.bindparam("pool"), IS_AT_HAND)
)
_RUNNING = sa.select(
    *jobs.c["replica_id", "pool", "priority", "deferrals", "work", "step", "steps"]
).where(has_status("running"), jobs.c.replica_id.in_(sa.bindparam("replicas", expanding=True)))


def _first_of_lane() -> sa.Select[Any]:
    head = head_of(sa.bindparam("lane"))
    job = head.selected_columns.id.table.c
    # A job that has run before has waited only since then.
    since = sa.func.coalesce(job.busy_until, job.created_at).label("since")
    columns = job["id", "priority", "work", "step", "steps", "need_tokens", "need_pixels"]
    return head.with_only_columns(*columns, since, now().label("now")).limit(CROWD)


_FIRST_OF_LANE = _first_of_lane()


def offers(
    db: Database, replica: ReplicaInfo, pool: Row, lanes: Sequence[Row], *, idle: bool
) -> dict[int, str | None]:
    """The lanes from which the replica may claim now, each with the job, or None for its oldest.

    `lanes` have waiting jobs, and are in the order of their turns.
    """
    with db.connect() as connection:
        fleet = _Fleet(connection, pool, replica)
        others = fleet.others(connection)
        offered: dict[int, str | None] = {}
        queue: list[tuple[int, Waiting]] = []
        for priority in PRIORITIES:
            own = [lane.lane_id for lane in lanes if lane.priority == priority]
            contested = priority == "interactive" or any(each.idle for each in others)
            if contested and (found := _in_turn(connection, own)) is not None:
                queue += [(lane, fleet.waiting(job)) for lane, job in found]
            else:
                offered |= dict.fromkeys(own)
    lane_of = {job.id: lane for lane, job in queue}
    asking = Candidate(replica.id, replica.gpus, idle)
    for job in jobs_for(asking, others, [job for _, job in queue]):
        offered.setdefault(lane_of[job.id], job.id)
    return offered


def _in_turn(connection: sa.Connection, lanes: Sequence[int]) -> list[tuple[int, Row]] | None:
    """The lanes' jobs, as the lanes would take turns. None if they are a crowd."""
    found: list[tuple[int, int, Row]] = []
    for lane in lanes:
        rows = connection.execute(_FIRST_OF_LANE, {"lane": lane})
        found += [(turn, lane, job) for turn, job in enumerate(rows)]
        if len(found) >= CROWD:
            return None
    return [(lane, job) for _, lane, job in sorted(found, key=lambda each: each[0])]


class _Fleet:
    """The replica that asks, and the pool's others that are at hand."""

    def __init__(self, connection: sa.Connection, pool: Row, asking: ReplicaInfo) -> None:
        self._pool, self._paces = pool.name, LayoutPaces(connection, pool)
        rows = connection.execute(_AT_HAND, {"pool": pool.name})
        self._others = [row for row in rows if row.id != asking.id]
        largest = parse_card(pool.card).capacity
        self._limits: list[tuple[Row | ReplicaInfo, Size | None]] = [
            (asking, size_limit(asking.capacity, largest)),
            *((row, size_limit(parse_capacity(row.capacity), largest)) for row in self._others),
        ]

    def others(self, connection: sa.Connection) -> list[Candidate]:
        running = connection.execute(_RUNNING, {"replicas": [row.id for row in self._others]}).all()
        candidates = []
        for row in self._others:
            # A job that has taken its last step leaves the GPUs in a moment.
            held = [job for job in running if job.replica_id == row.id and job.step != job.steps]
            if row.home != self._pool and any(job.pool != self._pool for job in held):
                continue  # It may go on with a pool that it prefers for as long as that has work.
            blocking = [self._seconds_left(job, row) for job in held if not may_be_paused(job)]
            half_steps = [self._seconds(job, row) / (2 * (job.steps or 1)) for job in held]
            free_in = sum(blocking) if blocking else sum(half_steps)
            candidates.append(
                Candidate(row.id, row.gpus, row.state != "busy" and not held, free_in)
            )
        return candidates

    def waiting(self, job: Row) -> Waiting:
        size = Size(job.need_tokens or 0, job.need_pixels or 0)
        able = (each for each, limit in self._limits if limit is None or fits(size, limit))
        seconds = {each.id: self._seconds_left(job, each) for each in able}
        return Waiting(job.id, job.priority, seconds, (job.now - job.since).total_seconds())

    def _seconds(self, job: Row, replica: Row | ReplicaInfo) -> float:
        return self._paces.seconds(job.work, replica.layout, replica.gpus)

    def _seconds_left(self, job: Row, replica: Row | ReplicaInfo) -> float:
        # Decoding counts as one more step.
        done: float = job.step / (job.steps + 1) if job.steps else 0
        return self._seconds(job, replica) * (1 - done)
