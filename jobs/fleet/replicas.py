"""Which replicas are alive, which of them are free, and which process holds a worker's name."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, islice
from typing import Any, Literal

import sqlalchemy as sa

from ... import __version__
from ...spec.card import Capacity
from ...spec.errors import CannotServe
from ...spec.teams import Team
from ..db.database import Database, now
from ..db.tables import JobRecord, drains, has_status, jobs, replica_pools, replicas

State = Literal["starting", "idle", "woken", "busy", "unwell", "stopping"]

POLL_SECONDS = 1.0
"""How often an idle replica polls for work, and reports that it is idle."""
NAME_HELD_SECONDS = 5 * POLL_SECONDS
"""Another process may take a worker's name once the worker has been silent for this long."""
_LOST_KEPT_SECONDS = 86400

IN_POOLS = replicas.join(replica_pools)
IS_LIVE = replicas.c.live_until > now()
IS_DRAINED = sa.exists().where(drains.c.worker == replicas.c.worker).correlate(replicas)
IS_DRAINING = IS_DRAINED & sa.exists().where(
    has_status("running"), jobs.c.replica_id == replicas.c.id
).correlate(replicas)
"""Whether a replica of a drained worker still has a job to finish."""
IS_SILENT = replicas.c.seen_at <= now(-NAME_HELD_SECONDS)
IS_READY = sa.and_(IS_LIVE, ~IS_DRAINED, replicas.c.state.in_(("idle", "woken", "busy")))
STATE = sa.case(
    (IS_READY, "ready"),
    (~IS_LIVE, "lost"),
    (IS_DRAINING, "draining"),
    (IS_DRAINED, "drained"),
    else_=replicas.c.state,
)
"""`ready`, or why a replica takes no job."""
_STILL_POLLS = sa.and_(replicas.c.seen_at > now(-3 * POLL_SECONDS), ~IS_DRAINED)
IS_RESPONSIVE = sa.and_(IS_READY, _STILL_POLLS)
"""Whether a job may be left to a replica. A few missed polls end that, long before its lease."""
_OF_OTHER_PROCESS = sa.and_(
    replicas.c.worker == sa.bindparam("worker"), replicas.c.process != sa.bindparam("process")
)
NAME_IS_TAKEN = sa.exists().where(_OF_OTHER_PROCESS, IS_LIVE, ~IS_SILENT)
"""Whether another process runs under a worker's name. The parameters are its `identity`."""


class NameTaken(CannotServe):
    """Another worker has this name. The two would take each other's jobs for their own."""


@dataclass(frozen=True)
class ReplicaInfo:
    """One replica of one worker process."""

    id: str
    worker: str
    pools: tuple[str, ...]
    """The replica serves a later pool only when the earlier ones have no work."""
    binding: str
    layout: str
    gpus: int
    lease_seconds: float
    capacity: Capacity | None = None
    process: str = ""
    """Differs between the processes that run under the worker's name, one after another."""
    elastic_ranks: int = 0
    """The number of replicas on its node, if that is elastic."""

    @property
    def identity(self) -> dict[str, str]:
        return {"worker": self.worker, "process": self.process}


def worker_of(replica_id: str) -> str:
    """Return the name of a replica's worker. A replica's id is that, a dot and a number."""
    return replica_id.rpartition(".")[0]


def members_of(worker: str, team: Team) -> list[str]:
    """Return the ids of a team's replicas."""
    return [f"{worker}.{rank}" for rank in team.ranks]


def has_joined(job: sa.FromClause = jobs) -> sa.ColumnElement[bool]:
    """Return the condition that a replica is in the team of the job's latest attempt."""
    return sa.and_(
        replicas.c.joined_job == job.c.id, replicas.c.joined_attempt == job.c.attempt_number
    )


def record_team(db: Database, worker: str, team: Team, job: JobRecord) -> None:
    update = replicas.update().where(replicas.c.id.in_(members_of(worker, team)))
    with db.connect() as connection:
        connection.execute(update.values(joined_job=job.id, joined_attempt=job.attempt_number))


@lru_cache(256)
def parse_capacity(document: str | None) -> Capacity | None:
    return Capacity.model_validate_json(document) if document else None


def require_name(connection: sa.Connection, replica: ReplicaInfo) -> None:
    """Raise `NameTaken` if another live process has this worker's name."""
    if connection.scalar(sa.select(NAME_IS_TAKEN), replica.identity):
        raise NameTaken(
            f"Another worker is running under the name {replica.worker}; give each its own --name"
        )


def take_name(db: Database, connection: sa.Connection, replica: ReplicaInfo) -> None:
    """Replace a silent worker of the same name, in the transaction that then enrols this one."""
    db.lock(connection, f"worker {replica.worker}")
    require_name(connection, replica)
    connection.execute(replicas.delete().where(_OF_OTHER_PROCESS), replica.identity)


def enrol(db: Database, connection: sa.Connection, replica: ReplicaInfo) -> None:
    """Add a replica to the fleet and to its pools, in the state `starting`."""
    row = db.insert(replicas).values(
        id=replica.id,
        **replica.identity,
        version=__version__,
        capacity=replica.capacity.model_dump_json() if replica.capacity else None,
        layout=replica.layout,
        gpus=replica.gpus,
        elastic_ranks=replica.elastic_ranks or None,
        home=replica.pools[0],
        state="starting",
        started_at=now(),
        **_liveness(replica),
    )
    connection.execute(row.on_conflict_do_nothing())
    connection.execute(
        db.insert(replica_pools).on_conflict_do_nothing(),
        [{"replica_id": replica.id, "pool": pool} for pool in replica.pools],
    )


def report(db: Database, replica: ReplicaInfo, state: State, trouble: str | None = None) -> None:
    """Record a replica's state, enrolling it again if it has been forgotten."""
    update = replicas.update().filter_by(id=replica.id, process=replica.process)
    update = update.values(state=state, trouble=trouble, **_liveness(replica))
    with db.connect() as connection:
        if connection.execute(update).rowcount:
            return
    with suppress(NameTaken), db.transaction() as connection:  # The worker notices, and exits.
        take_name(db, connection, replica)
        enrol(db, connection, replica)
        connection.execute(update)


def wake(db: Database, pool: str, count: int) -> list[str]:
    """Mark up to `count` idle replicas of each layout as woken, and return the worker of each.

    Only the replica itself makes it idle again, so wake-ups cannot pile up.
    """
    idle = replicas.c.state == "idle"
    query = sa.select(replicas.c.id, replicas.c.layout).select_from(IN_POOLS)
    query = query.where(replica_pools.c.pool == pool, idle, _STILL_POLLS)
    with db.connect() as connection:
        rows = connection.execute(query.order_by(replicas.c.layout, replicas.c.seen_at.desc()))
        ids = []
        for _, of_layout in groupby(rows.all(), lambda row: row.layout):
            ids += [row.id for row in islice(of_layout, count)]
        if not ids:
            return []
        update = replicas.update().where(replicas.c.id.in_(ids), idle).values(state="woken")
        return list(connection.scalars(update.returning(replicas.c.worker)))


def one_is_free(pool: sa.ColumnElement[str]) -> sa.Exists:
    """Return the condition that the pool has an idle replica which still polls."""
    free = replicas.c.state.in_(("idle", "woken"))
    return sa.exists().select_from(IN_POOLS).where(replica_pools.c.pool == pool, free, _STILL_POLLS)


def has_another_layout(pool: sa.ColumnElement[str]) -> sa.Exists:
    """Return the condition that a responsive replica offers more than the parameter `layout`."""
    is_elastic = replicas.c.elastic_ranks.is_not(None)
    another = sa.or_(replicas.c.layout != sa.bindparam("layout"), is_elastic)
    return (
        sa.exists()
        .select_from(IN_POOLS)
        .where(replica_pools.c.pool == pool, another, IS_RESPONSIVE)
    )


def why_none_is_ready(db: Database) -> str | None:
    """Return why no replica is ready, or None if one is."""
    with db.connect() as connection:
        if connection.execute(sa.select(replicas.c.id).where(IS_READY).limit(1)).first():
            return None
        live = sa.select(replicas.c.id, replicas.c.trouble, STATE.label("state")).where(IS_LIVE)
        example = connection.execute(live.limit(1)).first()
    if example is None:
        return "No worker is ready: none is running. Start one with `reelq worker MODEL`"
    detail = f" ({example.trouble})" if example.trouble else ""
    return f"No worker is ready: replica {example.id} is {example.state}{detail}"


def is_drained(db: Database, worker: str) -> bool:
    with db.connect() as connection:
        return connection.execute(sa.select(drains).filter_by(worker=worker)).first() is not None


def remove(db: Database, worker: str, **only: str) -> None:
    """Take a worker that has stopped in good order off the list."""
    with db.connect() as connection:
        connection.execute(replicas.delete().filter_by(worker=worker, **only))


def mark_lost(db: Database, worker: str, cause: str | None = None, **only: str) -> None:
    """Show a worker as lost now, without waiting for its silence."""
    update = replicas.update().filter_by(worker=worker, **only)
    with db.connect() as connection:
        connection.execute(update.values(live_until=now(-1), trouble=cause))


def forget_long_lost(db: Database) -> int:
    long_lost = replicas.c.live_until < now(-_LOST_KEPT_SECONDS)
    with db.connect() as connection:
        return connection.execute(replicas.delete().where(long_lost)).rowcount


def _liveness(replica: ReplicaInfo) -> dict[str, Any]:
    return {"seen_at": now(), "live_until": now(max(replica.lease_seconds, 3 * POLL_SECONDS))}
