"""How long a pool's jobs take, as moving averages."""

from dataclasses import dataclass

import sqlalchemy as sa

from ..db.database import Database, Row
from ..db.tables import pools
from .replicas import ReplicaInfo

# The newest job has this weight in a pool's moving averages.
_NEWEST = 0.25


@dataclass(frozen=True)
class Pace:
    """How long a pool's recent jobs took."""

    work: float
    busy_seconds: float
    finish_seconds: float
    """The time from the end of decoding to the recorded result."""

    @classmethod
    def of(cls, row: Row) -> "Pace | None":
        if row.mean_work is None:
            return None
        return cls(row.mean_work, row.mean_busy_seconds, row.mean_finish_seconds)

    def seconds(self, work: float | None) -> float:
        """A replica's time for that many floating-point operations, or for an average job."""
        return self.busy_seconds * (work / self.work if work else 1)


def record_pace(db: Database, replica_info: ReplicaInfo, pool: str, job: Pace) -> None:
    measured = {
        pools.c.mean_work: job.work,
        pools.c.mean_busy_seconds: job.busy_seconds,
        pools.c.mean_finish_seconds: job.finish_seconds,
    }
    means = {
        mean: sa.func.coalesce(mean * (1 - _NEWEST) + value * _NEWEST, value)
        for mean, value in measured.items()
    }
    update = pools.update().where(pools.c.name == pool, pools.c.binding == replica_info.binding)
    with db.connect() as connection:
        connection.execute(update.values(means))
