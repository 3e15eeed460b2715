"""How long a pool's jobs take, as moving averages: over all of them, and by layout and size."""

import math
from dataclasses import dataclass

import sqlalchemy as sa

from ...spec.teams import Team
from ..db.database import Database, Row
from ..db.tables import paces, pools
from .pools import parse_card
from .replicas import ReplicaInfo

# The newest job has this weight in a pool's moving averages.
_NEWEST_WEIGHT = 0.25
# An H100 and a CPU core do about this many FLOP/s. They serve until the pool has finished a job.
_GPU_RATE, _CPU_RATE = 5e14, 5e9


@dataclass(frozen=True)
class Pace:
    """How long a pool's recent jobs took."""

    work: float
    busy_seconds: float
    finish_seconds: float
    """The time from the end of decoding to the recorded result."""

    @classmethod
    def of(cls, row: Row) -> "Pace | None":
        """Read the averages in a row of `pools`. Returns None until the pool has finished a job."""
        if row.mean_work is None:
            return None
        return cls(row.mean_work, row.mean_busy_seconds, row.mean_finish_seconds)

    def seconds(self, work: float | None) -> float:
        """Return a replica's time for that many floating-point operations, or for a mean job."""
        return self.busy_seconds * (work / self.work if work else 1)


class LayoutPaces:
    """How long a job takes in each layout of a pool.

    Only jobs of about its size count, since a small job gains little from more GPUs.
    """

    def __init__(self, connection: sa.Connection, pool: Row) -> None:
        self._rows = connection.execute(sa.select(paces).filter_by(pool=pool.name)).all()
        self._overall = Pace.of(pool)
        capacity = parse_card(pool.card).capacity
        self._guess = _CPU_RATE if capacity and capacity.replica.endswith("CPU") else _GPU_RATE

    def seconds(self, work: float | None, layout: str, gpus: int) -> float:
        """Return a job's time in a layout.

        A layout that has not run such a job is taken to scale perfectly, so that it gets tried.
        """
        if not work:
            work = self._overall.work if self._overall else self._guess
        if not self._rows:
            return work / self._guess / gpus
        size = _size_class(work)
        nearest = min(self._rows, key=lambda row: abs(row.size_class - size)).size_class
        alike = [row for row in self._rows if row.size_class == nearest]
        own = [row for row in alike if (row.layout, row.size_class) == (layout, size)]
        measured = own or alike
        gpu_seconds_per_flop: float = min(row.gpus * row.seconds_per_flop for row in measured)
        return gpu_seconds_per_flop * work / gpus


def record_pace(
    db: Database, replica: ReplicaInfo, pool: str, job: Pace, team: Team | None = None
) -> None:
    """Add a finished job to the moving averages of its pool and its layout, or its team's."""
    layout, gpus = (team.layout.label, team.layout.gpus) if team else (replica.layout, replica.gpus)
    measured = {
        pools.c.mean_work: job.work,
        pools.c.mean_busy_seconds: job.busy_seconds * gpus / replica.gpus,
        pools.c.mean_finish_seconds: job.finish_seconds,
    }
    means = {
        mean: sa.func.coalesce(mean * (1 - _NEWEST_WEIGHT) + value * _NEWEST_WEIGHT, value)
        for mean, value in measured.items()
    }
    update = pools.update().where(pools.c.name == pool, pools.c.binding == replica.binding)
    with db.connect() as connection:
        if connection.execute(update.values(means)).rowcount:
            connection.execute(_add_to_layout(db, pool, layout, gpus, job))


def _add_to_layout(db: Database, pool: str, layout: str, gpus: int, job: Pace) -> sa.Insert:
    key = {"pool": pool, "layout": layout, "size_class": _size_class(job.work)}
    rate = job.busy_seconds / job.work
    mean = paces.c.seconds_per_flop * (1 - _NEWEST_WEIGHT) + rate * _NEWEST_WEIGHT
    insert = db.insert(paces).values(**key, gpus=gpus, seconds_per_flop=rate)
    return insert.on_conflict_do_update(index_elements=list(key), set_={"seconds_per_flop": mean})


def _size_class(work: float) -> int:
    return round(math.log2(work))
