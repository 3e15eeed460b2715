"""A job's position, its expected time and what holds it up, from a briefly cached snapshot.

The estimate assumes that higher priorities go first, and that the lanes of one take turns.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Sequence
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
from ..stats.budgets import held_back

# A queue up to this length is read whole. A longer one is judged by the places at its lanes' ends,
# which takes the same time at any length but still counts the jobs cancelled in between.
_SHORT = 500
_SHORT_FRESH_SECONDS = 0.1
_LONG_FRESH_SECONDS = 1.0
# With thousands of lanes a snapshot is slow to read, so it is kept longer in proportion.
_LANES_A_SECOND = 1000

_POOL = sa.bindparam("pool", type_=sa.Text)
_PACE = sa.select(pools.c.mean_work, pools.c.mean_busy_seconds, pools.c.mean_finish_seconds).where(
    pools.c.name == _POOL
)
_RUNNING = sa.select(jobs.c.work, jobs.c.step, jobs.c.steps, jobs.c.priority).where(
    has_status("running"), jobs.c.pool == _POOL
)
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
    .limit(_SHORT + 1)
)


class _ShortQueue:
    """Every queued job, in the order in which they are expected to start."""

    def __init__(self, queued: Sequence[Row], usual_work: float) -> None:
        self._usual_work = usual_work
        self._lanes: dict[int, list[tuple[int, str]]] = {}
        self._order: list[tuple[int, int, str]] = []
        self._work: list[float] = []
        self._keys: dict[str, tuple[int, int, str]] = {}
        self._lock = threading.Lock()
        for job in queued:
            self._add(job)

    def ahead_of(self, job: JobRecord) -> tuple[int, float]:
        """The number of jobs that start before this one, and their work."""
        with self._lock:
            count = bisect_left(self._order, self._keys.get(job.id) or self._add(job))
            return count, sum(self._work[:count])

    def _add(self, job: Row | JobRecord) -> tuple[int, int, str]:
        lane = self._lanes.setdefault(job.lane_id, [])
        turn = bisect_left(lane, (job.place, job.id))
        lane.insert(turn, (job.place, job.id))
        # Within one round of turns, the older job goes first.
        key = self._keys[job.id] = PRIORITIES.index(job.priority), turn, job.id
        index = bisect_left(self._order, key)
        self._order.insert(index, key)
        self._work.insert(index, job.work or self._usual_work)
        return key


class _Rivals:
    """The lanes of one priority, shortest first, with running totals. A lane's jobs count alike."""

    def __init__(self, lanes: list[tuple[int, float]]) -> None:
        lanes = sorted(lanes)
        self._lengths = [length for length, _ in lanes]
        self._jobs = [0, *accumulate(self._lengths)]
        self._work = [0, *accumulate(length * work for length, work in lanes)]
        self._work_a_round = [0, *accumulate(work for _, work in lanes)]

    def within(self, rounds: int) -> tuple[int, float]:
        """The jobs that start within that many rounds of turns, and their work."""
        emptied = bisect_left(self._lengths, rounds)
        work_a_round = self._work_a_round[-1] - self._work_a_round[emptied]
        count = self._jobs[emptied] + rounds * (len(self._lengths) - emptied)
        return count, self._work[emptied] + rounds * work_a_round

    @property
    def total(self) -> tuple[int, float]:
        return self._jobs[-1], self._work[-1]


class _LongQueue:
    """The length of each lane, and the work of its first job."""

    def __init__(self, ends: Sequence[Row], usual_work: float) -> None:
        self._usual_work = usual_work
        self._lanes = {
            lane_id: (priority, first, last - first + 1, work or usual_work)
            for lane_id, _, priority, first, last, work in ends
        }
        self._rivals = {
            priority: _Rivals([lane[2:] for lane in self._lanes.values() if lane[0] == priority])
            for priority in PRIORITIES
        }

    def ahead_of(self, job: JobRecord) -> tuple[int, float]:
        unseen = job.priority, job.place, 0, job.work or self._usual_work
        _, first, length, work = self._lanes.get(job.lane_id, unseen)
        before = max(job.place - first, 0)
        parts = [self._rivals[each].total for each in PRIORITIES[: PRIORITIES.index(job.priority)]]
        parts.append(self._rivals[job.priority].within(before + 1))
        # That counted the job's own lane like a rival, so its part is corrected.
        correction = before - min(length, before + 1)
        parts.append((correction, correction * work))
        return sum(count for count, _ in parts), sum(work for _, work in parts)


class Eta(NamedTuple):
    position: int | None = None
    seconds: float | None = None
    """The time until the job's result."""
    warning: str | None = None
    """Why the job cannot start, unless that is its batch's doing."""
    paused: bool = False


@dataclass
class _Snapshot:
    pace: Pace | None
    coverage: Coverage
    over_budget: set[str]
    open_lanes: set[int]
    newest_lane: int
    running: Sequence[Row]
    queue: _ShortQueue | _LongQueue
    fresh_until: float

    def is_paused(self, job: JobRecord) -> bool:
        """A lane that is newer than the snapshot is taken to be open."""
        return job.lane_id <= self.newest_lane and job.lane_id not in self.open_lanes

    def obstacle_of(self, job: JobRecord) -> str | None:
        if job.tenant in self.over_budget:
            return held_back(job.tenant)
        return self.coverage.warning_for(Size(job.need_tokens or 0, job.need_pixels or 0))


class EtaEstimator:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._snapshots: dict[str, _Snapshot] = {}

    def forget(self, pool: str) -> None:
        """Have a change show at once, unless the queue is so long that one hardly matters."""
        if (snapshot := self._snapshots.get(pool)) and isinstance(snapshot.queue, _ShortQueue):
            self._snapshots.pop(pool, None)

    def of(self, job: JobRecord) -> Eta:
        """The job must be unfinished. Only one that is ready to be claimed has a position."""
        snapshot = self._snapshot(job.pool)
        paused = job.status == "queued" and snapshot.is_paused(job)
        if job.awaits_prompt:
            return Eta(warning=job.upsampling_warning, paused=paused)
        if paused:
            return Eta(paused=True)
        pace, replicas = snapshot.pace, snapshot.coverage.replicas
        if job.status == "running":
            left = round(_seconds_left(job, pace) + pace.finish_seconds, 3) if pace else None
            return Eta(seconds=left)
        jobs_ahead, work_ahead = snapshot.queue.ahead_of(job)
        if (obstacle := snapshot.obstacle_of(job)) or pace is None:
            return Eta(jobs_ahead + 1, warning=obstacle)
        # An interactive job does not wait for the bulk jobs that it will pause.
        urgent = job.priority == "interactive"
        blocking = [row for row in snapshot.running if not (urgent and row.priority == "bulk")]
        wait = 0.0
        if len(blocking) + jobs_ahead >= replicas:
            seconds = pace.seconds(work_ahead) if jobs_ahead else 0
            seconds += sum(_seconds_left(row, pace) for row in blocking)
            wait = seconds / replicas
        return Eta(jobs_ahead + 1, round(wait + pace.seconds(job.work) + pace.finish_seconds, 3))

    def _snapshot(self, pool: str) -> _Snapshot:
        snapshot = self._snapshots.get(pool)
        if snapshot is None or snapshot.fresh_until < time.monotonic():
            if snapshot:  # Other threads go on with the old one meanwhile.
                snapshot.fresh_until = time.monotonic() + _LONG_FRESH_SECONDS
            snapshot = self._snapshots[pool] = self._read(pool)
        return snapshot

    def _read(self, pool: str) -> _Snapshot:
        with self._db.connect() as connection:
            measured = connection.execute(_PACE, {"pool": pool}).first()
            running = connection.execute(_RUNNING, {"pool": pool}).all()
            coverage, over_budget = (
                coverage_of(connection, pool),
                set(connection.scalars(OVER_BUDGET)),
            )
            newest_lane = connection.execute(_NEWEST_LANE).scalar_one()
            opened = connection.execute(_OPEN_LANES, {"pool": pool}).all()
            ends = [row for row in opened if row.last and row.tenant not in over_budget]
            some = [row.id for row in ends[: _SHORT + 1]]
            queued = connection.execute(_QUEUED, {"lanes": some}).all()
        pace = Pace.of(measured) if measured else None
        usual_work = pace.work if pace else 0
        queue: _ShortQueue | _LongQueue
        if len(queued) <= _SHORT:
            queue, fresh = _ShortQueue(queued, usual_work), _SHORT_FRESH_SECONDS
        else:
            queue = _LongQueue(ends, usual_work)
            fresh = _LONG_FRESH_SECONDS * max(1, len(ends) / _LANES_A_SECOND)
        open_lanes, until = {row.id for row in opened}, time.monotonic() + fresh
        return _Snapshot(
            pace, coverage, over_budget, open_lanes, newest_lane, running, queue, until
        )


def seconds_left_in(connection: sa.Connection, pool: str) -> list[float]:
    """How long each of the pool's running jobs will keep its replica, once a job has been timed."""
    measured = connection.execute(_PACE, {"pool": pool}).first()
    if not (pace := measured and Pace.of(measured)):
        return []
    return [_seconds_left(job, pace) for job in connection.execute(_RUNNING, {"pool": pool})]


def _seconds_left(job: Row | JobRecord, pace: Pace) -> float:
    return pace.seconds(job.work) * (1 - job.step / job.steps if job.steps else 1)
