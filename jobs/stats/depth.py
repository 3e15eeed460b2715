"""Counts the jobs that wait and run now. That takes no longer for a longer queue."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from ..db.database import Database, Row, now
from ..db.lanes import MAY_RUN, end_of_lane
from ..db.tables import OUTCOMES, batches, has_status, jobs, lanes, pools
from ..fleet.pace import Pace
from .totals import UsageKey

# Single jobs are counted up to this many in all. Longer lanes are judged by the places at their
# ends, which also counts the jobs cancelled in between. A batch keeps its own exact counts.
MOST_COUNTED = 25_000

_LANES = (
    sa.select(
        lanes,
        MAY_RUN.label("may_run"),
        pools.c.mean_work,
        pools.c.mean_busy_seconds,
        pools.c.mean_finish_seconds,
        (batches.c.total - sum(batches.c[outcome] for outcome in OUTCOMES)).label("unfinished"),
        end_of_lane("place", lanes.c.id, last=False).label("first"),
        end_of_lane("place", lanes.c.id, last=True).label("last"),
        end_of_lane("work", lanes.c.id, last=False).label("work"),
        end_of_lane("created_at", lanes.c.id, last=False).label("oldest"),
        now().label("now"),
    )
    .select_from(lanes.outerjoin(batches).outerjoin(pools, pools.c.name == lanes.c.pool))
    .where(batches.c.completed_at.is_(None), batches.c.state.is_distinct_from("cancelled"))
)
_COUNTS = sa.select(
    lanes.c.id,
    sa.select(sa.func.count())
    .where(has_status("queued"), jobs.c.lane_id == lanes.c.id)
    .scalar_subquery(),
).where(lanes.c.id.in_(sa.bindparam("lanes", expanding=True)))
_RUNNING = (
    sa.select(lanes, jobs.c.provenance["layout"].as_string().label("layout"))
    .join_from(jobs, lanes)
    .where(has_status("running"))
)


@dataclass(frozen=True)
class LaneDepth:
    """The number of jobs in one lane that are in one state."""

    key: UsageKey
    priority: str
    state: Literal["queued", "paused", "running"]
    jobs: int
    oldest_wait_seconds: float | None = None
    work_seconds: float = 0
    """The time that one replica would need for them, or 0 until the pool has finished a job."""


def lane_depths(db: Database) -> list[LaneDepth]:
    """Return the depth of each lane with ready jobs, and an entry for each running job."""
    with db.connect() as connection:
        waiting = [lane for lane in connection.execute(_LANES) if lane.oldest]
        running = connection.execute(_RUNNING).all()
        counted = dict(connection.execute(_COUNTS, {"lanes": _lanes_to_count(waiting)}).all())
    found = [LaneDepth(_key(job, job.layout), job.priority, "running", 1) for job in running]
    running_by_lane = Counter(lane.id for lane in running)
    for lane in waiting:
        count = counted.get(lane.id, _span(lane))
        if lane.unfinished is not None:  # It is a batch's lane.
            count = max(lane.unfinished - running_by_lane[lane.id], 0)
        if not lane.may_run:
            found.append(LaneDepth(_key(lane), lane.priority, "paused", count))
            continue
        wait = (lane.now - lane.oldest).total_seconds()
        pace = Pace.of(lane)
        work = count * pace.seconds(lane.work) if pace else 0
        found.append(LaneDepth(_key(lane), lane.priority, "queued", count, wait, work))
    return found


def demand(db: Database, pool: str) -> int:
    """Return the number of the pool's jobs that are running or free to run.

    Requests cannot name a pool until a worker has given it a model. So a new pool asks for one
    worker, or an autoscaler would never start it.
    """
    depths = [
        depth for depth in lane_depths(db) if depth.key.pool == pool and depth.state != "paused"
    ]
    count = sum(depth.jobs for depth in depths)
    with db.connect() as connection:
        is_new = pool not in connection.scalars(sa.select(pools.c.name)).all()
    return max(count, 1) if is_new else count


def _lanes_to_count(waiting: list[Row]) -> list[int]:
    """Return the ids of the shortest lanes of single jobs, up to `MOST_COUNTED` jobs in all."""
    of_single_jobs = [lane for lane in waiting if lane.unfinished is None]
    ids = []
    total = 0
    for lane in sorted(of_single_jobs, key=_span):
        total += _span(lane)
        if total <= MOST_COUNTED:
            ids.append(lane.id)
    return ids


def _span(lane: Row) -> int:
    """Return a lane's length as judged by the places at its ends."""
    return int(lane.last - lane.first + 1)


def _key(lane: Row, layout: str = "") -> UsageKey:
    return UsageKey(lane.pool, layout, lane.tenant, lane.batch)
