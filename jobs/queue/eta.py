"""Queue positions and expected times, from a picture of the pool that is briefly kept."""

import threading
import time
from bisect import bisect_left, insort
from dataclasses import dataclass, field

import sqlalchemy as sa

from ...spec.job import PRIORITIES
from ..db.database import Database, Row
from ..db.lanes import end_of_lane
from ..db.tables import has_status, jobs, lanes, pools
from ..fleet.pace import Pace
from ..fleet.pools import READY_REPLICAS

# A queue up to this length is read whole. A longer one is judged by the places at its lanes' ends,
# which takes the same time at any length but still counts jobs cancelled in between.
_SHORT = 500
_SHORT_FRESH_SECONDS = 0.1
_LONG_FRESH_SECONDS = 1.0


_POOL = sa.bindparam("pool", type_=sa.Text)
_PACE = sa.select(
    pools.c.mean_work, pools.c.mean_busy_seconds, pools.c.mean_finish_seconds, READY_REPLICAS
).where(pools.c.name == _POOL)
_RUNNING = sa.select(jobs.c.work, jobs.c.step, jobs.c.steps, jobs.c.priority).where(
    has_status("running"), jobs.c.pool == _POOL
)
_LANES = sa.select(
    lanes.c.id,
    lanes.c.priority,
    end_of_lane("place", lanes.c.id, last=False).label("first"),
    end_of_lane("place", lanes.c.id, last=True).label("last"),
    end_of_lane("work", lanes.c.id, last=False).label("work"),
).where(lanes.c.pool == _POOL, lanes.c.open)
_QUEUED = (
    sa.select(jobs.c.lane_id, jobs.c.place, jobs.c.id, jobs.c.work)
    .where(has_status("queued"), jobs.c.lane_id.in_(sa.bindparam("lanes", expanding=True)))
    .order_by(jobs.c.lane_id, jobs.c.place, jobs.c.id)
    .limit(_SHORT + 1)
)


@dataclass
class _Lane:
    rank: int
    first: int
    last: int
    work: float | None
    """Of its first job, taken for that of all where they are not listed."""
    listed: list[tuple[int, str, float | None]] | None = None

    @property
    def length(self) -> int:
        return self.last - self.first + 1 if self.listed is None else len(self.listed)

    def ahead_of(self, job: Row) -> int:
        """How many of its jobs come before this one, which joins it if it is new."""
        self.last = max(self.last, job.place)
        if self.listed is None:
            return max(job.place - self.first, 0)
        index = bisect_left(self.listed, (job.place, job.id))
        if index == len(self.listed) or self.listed[index][1] != job.id:
            insort(self.listed, (job.place, job.id, job.work))
        return index

    def seconds(self, count: int, pace: Pace) -> float:
        if self.listed is None:
            return count * pace.seconds(self.work)
        work = sum(work or pace.work for *_, work in self.listed[:count])
        return pace.seconds(work) if count else 0


@dataclass
class _Picture:
    pace: Pace | None
    replicas: int
    running: list[Row]
    fresh_until: float
    short: bool
    lanes: dict[int, _Lane] = field(default_factory=dict)


class EtaEstimator:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._pictures: dict[str, _Picture] = {}
        self._lock = threading.Lock()

    def forget(self, pool: str) -> None:
        self._pictures.pop(pool, None)

    def of(self, job: Row) -> tuple[int | None, float | None]:
        """An unfinished job's position, if it is queued, and the seconds until its result."""
        picture = self._picture(job.pool)
        pace = picture.pace
        if job.status == "running":
            return None, round(_seconds_left(job, pace) + pace.finish_seconds, 3) if pace else None
        with self._lock:
            ahead = _ahead(picture, job)
            position = 1 + sum(count for _, count in ahead)
            if pace is None or not picture.replicas:
                return position, None
            work_ahead = sum(lane.seconds(count, pace) for lane, count in ahead)
        # An interactive job does not wait for the bulk jobs that it will pause.
        urgent = job.priority == "interactive"
        blocking = [row for row in picture.running if not (urgent and row.priority == "bulk")]
        wait = 0.0
        if len(blocking) + position > picture.replicas:
            work_ahead += sum(_seconds_left(row, pace) for row in blocking)
            wait = work_ahead / picture.replicas
        return position, round(wait + pace.seconds(job.work) + pace.finish_seconds, 3)

    def _picture(self, pool: str) -> _Picture:
        picture = self._pictures.get(pool)
        if picture is None or picture.fresh_until < time.monotonic():
            if picture:  # Other threads go on with the old one meanwhile.
                picture.fresh_until = time.monotonic() + _SHORT_FRESH_SECONDS
            picture = self._pictures[pool] = self._read(pool)
        return picture

    def _read(self, pool: str) -> _Picture:
        with self._db.connect() as connection:
            measured = connection.execute(_PACE, {"pool": pool}).first()
            running = list(connection.execute(_RUNNING, {"pool": pool}))
            ends = [row for row in connection.execute(_LANES, {"pool": pool}) if row.last]
            queued = connection.execute(_QUEUED, {"lanes": [row.id for row in ends]}).all()
        short = len(queued) <= _SHORT
        picture = _Picture(
            pace=Pace.of(measured) if measured else None,
            replicas=measured.ready if measured else 0,
            running=running,
            fresh_until=time.monotonic() + (_SHORT_FRESH_SECONDS if short else _LONG_FRESH_SECONDS),
            short=short,
        )
        listed: dict[int, list[tuple[int, str, float | None]]] = {row.id: [] for row in ends}
        for lane_id, place, job_id, work in queued:
            listed[lane_id].append((place, job_id, work))
        for row in ends:
            rank = PRIORITIES.index(row.priority)
            picture.lanes[row.id] = _Lane(
                rank, row.first, row.last, row.work, listed[row.id] if short else None
            )
        return picture


def _ahead(picture: _Picture, job: Row) -> list[tuple[_Lane, int]]:
    """How many jobs of each lane are expected to start before this one."""
    if job.lane_id not in picture.lanes:
        picture.lanes[job.lane_id] = _Lane(
            PRIORITIES.index(job.priority),
            job.place,
            job.place,
            job.work,
            [] if picture.short else None,
        )
    own = picture.lanes[job.lane_id]
    before = own.ahead_of(job)
    ahead = [(own, before)]
    for lane in picture.lanes.values():
        if lane.rank < own.rank:
            ahead.append((lane, lane.length))
        elif lane.rank == own.rank and lane is not own:
            # Lanes take turns, and in the last round the older job goes first.
            rival = lane.listed[before : before + 1] if lane.listed is not None else None
            turns = before + (not rival or rival[0][1] < job.id)
            ahead.append((lane, min(lane.length, turns)))
    return ahead


def _seconds_left(job: Row, pace: Pace) -> float:
    return pace.seconds(job.work) * (1 - job.step / job.steps if job.steps else 1)
