"""Which replicas are alive, and which of them are free."""

from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from ...spec.card import Capacity
from ..db.database import Database, now
from ..db.tables import drains, replica_pools, replicas

State = Literal["starting", "idle", "woken", "busy", "unwell", "stopping"]

POLL_SECONDS = 1.0
"""How often an idle replica looks for work unasked, and says that it is idle."""

IN_POOLS = replicas.join(replica_pools)
IS_LIVE = replicas.c.live_until > now()
IS_DRAINED = sa.exists().where(drains.c.worker == replicas.c.worker).correlate(replicas)
IS_READY = sa.and_(IS_LIVE, ~IS_DRAINED, replicas.c.state.in_(("idle", "woken", "busy")))
_STILL_POLLS = sa.and_(replicas.c.seen_at > now(-3 * POLL_SECONDS), ~IS_DRAINED)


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


def enrol(db: Database, connection: sa.Connection, replica: ReplicaInfo) -> None:
    row = db.insert(replicas).values(
        id=replica.id,
        worker=replica.worker,
        layout=replica.layout,
        gpus=replica.gpus,
        home=replica.pools[0],
        state="starting",
        started_at=now(),
        **_signs_of_life(replica),
    )
    connection.execute(row.on_conflict_do_nothing())
    connection.execute(
        db.insert(replica_pools).on_conflict_do_nothing(),
        [{"replica_id": replica.id, "pool": pool} for pool in replica.pools],
    )


def report(db: Database, replica: ReplicaInfo, state: State, trouble: str | None = None) -> None:
    """Record a replica's state, enrolling it again if upkeep had taken it for dead."""
    update = replicas.update().where(replicas.c.id == replica.id)
    update = update.values(state=state, trouble=trouble, **_signs_of_life(replica))
    with db.connect() as connection:
        if connection.execute(update).rowcount:
            return
    with db.transaction() as connection:
        enrol(db, connection, replica)
        connection.execute(update)


def wake(db: Database, pool: str, count: int) -> list[str]:
    """Mark up to `count` idle replicas as woken, and return the worker of each.

    Only the replica itself makes it idle again, so wake-ups cannot pile up.
    """
    idle = replicas.c.state == "idle"
    query = sa.select(replicas.c.id).select_from(IN_POOLS)
    query = query.where(replica_pools.c.pool == pool, idle, _STILL_POLLS)
    with db.connect() as connection:
        ids = connection.scalars(query.order_by(replicas.c.seen_at.desc()).limit(count)).all()
        if not ids:
            return []
        update = replicas.update().where(replicas.c.id.in_(ids), idle).values(state="woken")
        return list(connection.scalars(update.returning(replicas.c.worker)))


def one_is_free(pool: sa.ColumnElement[str]) -> sa.Exists:
    free = replicas.c.state.in_(("idle", "woken"))
    return sa.exists().select_from(IN_POOLS).where(replica_pools.c.pool == pool, free, _STILL_POLLS)


def why_none_is_ready(db: Database) -> str | None:
    with db.connect() as connection:
        if connection.execute(sa.select(replicas.c.id).where(IS_READY).limit(1)).first():
            return None
        live = sa.select(replicas, IS_DRAINED.label("drained")).where(IS_LIVE)
        other = connection.execute(live.limit(1)).first()
    if other is None:
        return "No worker is ready: none is running. Start one with `reelq worker MODEL`"
    detail = f" ({other.trouble})" if other.trouble else ""
    state = "drained" if other.drained else other.state
    return f"No worker is ready: replica {other.id} is {state}{detail}"


def remove(db: Database, worker: str) -> None:
    with db.connect() as connection:
        connection.execute(replicas.delete().where(replicas.c.worker == worker))


def remove_dead(db: Database) -> int:
    with db.connect() as connection:
        return connection.execute(replicas.delete().where(replicas.c.live_until < now())).rowcount


def _signs_of_life(replica: ReplicaInfo) -> dict[str, Any]:
    return {"seen_at": now(), "live_until": now(max(replica.lease_seconds, 3 * POLL_SECONDS))}
