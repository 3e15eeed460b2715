"""Estimates a job's position and time, and what holds it up, from a briefly cached snapshot.

The estimate assumes that higher priorities go first, and that the lanes of a priority take turns.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import sqlalchemy as sa

from ...spec.admission import Size
from ...spec.job import PRIORITIES
from ..db.database import Database, Row
from ..db.lanes import OVER_BUDGET, end_of_lane, is_ready
from ..db.tables import JobRecord, has_status, jobs, lanes, pools
from ..fleet.coverage import Coverage, coverage_of
from ..fleet.pace import Pace
from ..fleet.replicas import has_joined
from ..stats.budgets import over_budget_warning

# A queue up to this length is read whole. A longer one is judged by the places at its lanes' ends,
# which takes the same time at any length but still counts the jobs cancelled in between.
SHORT_QUEUE = 500
_SHORT_FRESH_SECONDS = 0.1
_LONG_FRESH_SECONDS = 1.0
# With thousands of lanes a snapshot is slow to read, so it is kept longer in proportion.
_LANES_A_SECOND = 1000

_POOL = sa.bindparam("pool", type_=sa.Text)
_PACE = sa.select(pools.c.mean_work, pools.c.mean_busy_seconds, pools.c.mean_finish_seconds).where(
    pools.c.name == _POOL
)
_TEAM_SIZE = sa.select(sa.func.count()).where(has_joined()).correlate(jobs).scalar_subquery()
_RUNNING = sa.select(
    *jobs.c["id", "work", "step", "steps", "priority"], _TEAM_SIZE.label("team_size")
).where(has_status("running"), jobs.c.pool == _POOL)
_OPEN_LANES = sa.select(
    lanes.c.id,
    lanes.c.tenant,
    lanes.c.priority,
    end_of_lane("place", lanes.c.id, last=False).label("first"),
    end_of_lane("place", lanes.c.id, last=True).label("last"),
    end_of_lane("work", lanes.c.id, last=False).label("work"),
).where(lanes.c.pool == _POOL, lanes.c.open)
_NEWEST_LANE = sa.select(sa.func.coalesce(sa.func.max(lanes.c.id), 0))
_QUEUED = (
    sa.select(*jobs.c["lane_id", "place", "id", "priority", "work"])
    .where(is_ready(), jobs.c.lane_id.in_(sa.bindparam("lanes", expanding=True)))
    .order_by(jobs.c.lane_id, jobs.c.place, jobs.c.id)
    .limit(SHORT_QUEUE + 1)
)


class _Ahead(NamedTuple):
    """Some jobs that start before another one."""

    jobs: int
    work: float


class _StartOrder(NamedTuple):
    """Sorts queued jobs by when they are expected to start."""

    priority: int
    turn: int
    """How many jobs of its own lane come before it."""
    job_id: str
    """Ids sort by age, so the older job goes first within one round of turns."""


class _Lane(NamedTuple):
    """A lane of a long queue. All of its jobs are taken to have the work of the first."""

    priority: str
    first_place: int
    length: int
    work_per_job: float


class _ShortQueue:
    """Every queued job, in the order in which they are expected to start."""

    def __init__(self, queued: Sequence[Row], usual_work: float) -> None:
        self._usual_work = usual_work
        self._lanes: dict[int, list[tuple[int, str]]] = {}
        self._order: list[_StartOrder] = []
        self._work: list[float] = []
        self._by_job: dict[str, _StartOrder] = {}
        self._lock = threading.Lock()
        for job in queued:
            self._add(job)

    def ahead_of(self, job: JobRecord) -> _Ahead:
        with self._lock:
            if job.id not in self._by_job:  # It is newer than the snapshot.
                self._add(job)
            count = bisect_left(self._order, self._by_job[job.id])
            return _Ahead(count, sum(self._work[:count]))

    def _add(self, job: Row | JobRecord) -> None:
        lane = self._lanes.setdefault(job.lane_id, [])
        turn = bisect_left(lane, (job.place, job.id))
        lane.insert(turn, (job.place, job.id))
        start = _StartOrder(PRIORITIES.index(job.priority), turn, job.id)
        self._by_job[job.id] = start
        index = bisect_left(self._order, start)
        self._order.insert(index, start)
        self._work.insert(index, job.work or self._usual_work)


class _RoundRobin:
    """The lanes of one priority, which start one job each in every round."""

    def __init__(self, lanes: Iterable[_Lane]) -> None:
        by_length = sorted(lanes, key=lambda lane: (lane.length, lane.work_per_job))
        self._lengths = [lane.length for lane in by_length]
        # In these running totals, entry n covers the n shortest lanes.
        self._jobs = [0, *accumulate(self._lengths)]
        self._work = [0, *accumulate(lane.length * lane.work_per_job for lane in by_length)]
        self._work_a_round = [0, *accumulate(lane.work_per_job for lane in by_length)]

    def within(self, rounds: int) -> _Ahead:
        """Return the jobs that start within that many rounds."""
        emptied = bisect_left(self._lengths, rounds)
        work_a_round = self._work_a_round[-1] - self._work_a_round[emptied]
        count = self._jobs[emptied] + rounds * (len(self._lengths) - emptied)
        return _Ahead(count, self._work[emptied] + rounds * work_a_round)

    @property
    def total(self) -> _Ahead:
        return _Ahead(self._jobs[-1], self._work[-1])


class _LongQueue:
    """A queue that is known only by the ends of its lanes."""

    def __init__(self, ends: Sequence[Row], usual_work: float) -> None:
        self._usual_work = usual_work
        self._lanes: dict[int, _Lane] = {}
        for row in ends:
            length = row.last - row.first + 1
            self._lanes[row.id] = _Lane(row.priority, row.first, length, row.work or usual_work)
        self._by_priority = {
            priority: _RoundRobin(
                lane for lane in self._lanes.values() if lane.priority == priority
            )
            for priority in PRIORITIES
        }

    def ahead_of(self, job: JobRecord) -> _Ahead:
        lane = self._lanes.get(job.lane_id)
        if lane is None:  # It was empty when the snapshot was read.
            lane = _Lane(job.priority, job.place, 0, job.work or self._usual_work)
        before_in_lane = max(job.place - lane.first_place, 0)
        higher_priorities = PRIORITIES[: PRIORITIES.index(job.priority)]
        parts = [self._by_priority[priority].total for priority in higher_priorities]
        parts.append(self._by_priority[job.priority].within(before_in_lane + 1))
        # That counted the job's own lane like any other, and so may include the job itself.
        correction = before_in_lane - min(lane.length, before_in_lane + 1)
        parts.append(_Ahead(correction, correction * lane.work_per_job))
        return _Ahead(sum(part.jobs for part in parts), sum(part.work for part in parts))


class Eta(NamedTuple):
    """What is expected of an unfinished job."""

    position: int | None = None
    seconds: float | None = None
    """The time until the job's result."""
    warning: str | None = None
    """Why the job cannot start, unless that is its batch's doing."""
    paused: bool = False


@dataclass
class _Snapshot:
    """One pool's queue and replicas at one moment."""

    pace: Pace | None
    coverage: Coverage
    over_budget: set[str]
    open_lanes: set[int]
    newest_lane: int
    running: Sequence[Row]
    queue: _ShortQueue | _LongQueue
    fresh_until: float

    def is_paused(self, job: JobRecord) -> bool:
        """Return whether the job's lane is closed. One newer than the snapshot counts as open."""
        return job.lane_id <= self.newest_lane and job.lane_id not in self.open_lanes

    def replicas_at_work_on(self, job: JobRecord) -> int:
        """Return the size of a running job's team, or 1 if it has none."""
        return next((row.team_size for row in self.running if row.id == job.id), 0) or 1

    def obstacle_of(self, job: JobRecord) -> str | None:
        """Return a warning if the job waits for its tenant's budget or for a suitable replica."""
        if job.tenant in self.over_budget:
            return over_budget_warning(job.tenant)
        return self.coverage.warning_for(Size(job.need_tokens or 0, job.need_pixels or 0))

    def seconds_until_start(self, job: JobRecord, ahead: _Ahead, pace: Pace) -> float:
        """Return how long a job will wait for a replica."""
        blocking = self.running
        if job.priority == "interactive":  # It does not wait for the bulk jobs that it will pause.
            blocking = [other for other in blocking if other.priority != "bulk"]
        if len(blocking) + ahead.jobs < self.coverage.replicas:
            return 0.0
        seconds = pace.seconds(ahead.work) if ahead.jobs else 0
        seconds += sum(_seconds_left(other, pace) for other in blocking)
        return seconds / self.coverage.replicas


class EtaEstimator:
    """Estimates jobs from one snapshot for each pool. It is safe to share between threads."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._snapshots: dict[str, _Snapshot] = {}

    def forget(self, pool: str) -> None:
        """Drop a pool's snapshot after a change, unless its queue is too long for that to show."""
        snapshot = self._snapshots.get(pool)
        if snapshot and isinstance(snapshot.queue, _ShortQueue):
            self._snapshots.pop(pool, None)

    def of(self, job: JobRecord) -> Eta:
        """Estimate an unfinished job. Only one that is ready to be claimed has a position."""
        snapshot = self._snapshot(job.pool)
        paused = job.status == "queued" and snapshot.is_paused(job)
        if job.awaits_prompt:
            return Eta(warning=job.upsampling_warning, paused=paused)
        if paused:
            return Eta(paused=True)
        pace = snapshot.pace
        if job.status == "running":
            if pace is None:
                return Eta()
            seconds = _seconds_left(job, pace) / snapshot.replicas_at_work_on(job)
            return Eta(seconds=round(seconds + pace.finish_seconds, 3))
        ahead = snapshot.queue.ahead_of(job)
        position = ahead.jobs + 1
        obstacle = snapshot.obstacle_of(job)
        if obstacle or pace is None:
            return Eta(position, warning=obstacle)
        wait = snapshot.seconds_until_start(job, ahead, pace)
        return Eta(position, round(wait + pace.seconds(job.work) + pace.finish_seconds, 3))

    def _snapshot(self, pool: str) -> _Snapshot:
        snapshot = self._snapshots.get(pool)
        if snapshot is None or snapshot.fresh_until < time.monotonic():
            if snapshot:  # Other threads go on with the old one while this one reads.
                snapshot.fresh_until = time.monotonic() + _LONG_FRESH_SECONDS
            snapshot = self._read(pool)
            self._snapshots[pool] = snapshot
        return snapshot

    def _read(self, pool: str) -> _Snapshot:
        with self._db.connect() as connection:
            pace = _pace_of(connection, pool)
            running = connection.execute(_RUNNING, {"pool": pool}).all()
            coverage = coverage_of(connection, pool)
            over_budget = set(connection.scalars(OVER_BUDGET))
            newest_lane = connection.execute(_NEWEST_LANE).scalar_one()
            open_lanes = connection.execute(_OPEN_LANES, {"pool": pool}).all()
            ends = [lane for lane in open_lanes if lane.last and lane.tenant not in over_budget]
            lane_ids = [lane.id for lane in ends[: SHORT_QUEUE + 1]]
            queued = connection.execute(_QUEUED, {"lanes": lane_ids}).all()
        usual_work = pace.work if pace else 0
        queue: _ShortQueue | _LongQueue
        if len(queued) <= SHORT_QUEUE:
            queue = _ShortQueue(queued, usual_work)
            fresh_seconds = _SHORT_FRESH_SECONDS
        else:
            queue = _LongQueue(ends, usual_work)
            fresh_seconds = _LONG_FRESH_SECONDS * max(1, len(ends) / _LANES_A_SECOND)
        return _Snapshot(
            pace=pace,
            coverage=coverage,
            over_budget=over_budget,
            open_lanes={lane.id for lane in open_lanes},
            newest_lane=newest_lane,
            running=running,
            queue=queue,
            fresh_until=time.monotonic() + fresh_seconds,
        )


def seconds_left_in(connection: sa.Connection, pool: str) -> list[float]:
    """Return the seconds left of each of the pool's running jobs, once a job has been timed."""
    pace = _pace_of(connection, pool)
    if pace is None:
        return []
    return [_seconds_left(job, pace) for job in connection.execute(_RUNNING, {"pool": pool})]


def _pace_of(connection: sa.Connection, pool: str) -> Pace | None:
    row = connection.execute(_PACE, {"pool": pool}).first()
    return Pace.of(row) if row else None


def _seconds_left(job: Row | JobRecord, pace: Pace) -> float:
    share_done = job.step / job.steps if job.steps else 0
    return pace.seconds(job.work) * (1 - share_done)
