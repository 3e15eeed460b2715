"""The workers as an operator sees them, and draining one."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from ...spec.admin import HeldJob, Replica, Worker
from ...spec.job import Progress
from ...spec.jsontext import brief
from ..db.database import Database, Row
from ..db.tables import drains, has_status, jobs, replica_pools, replicas
from ..errors import NotFound
from . import pools
from .replicas import IN_POOLS, IS_DRAINED, IS_LIVE

_REPLICAS = (
    sa.select(replicas, replica_pools.c.pool, IS_DRAINED.label("drained"))
    .select_from(IN_POOLS)
    .where(IS_LIVE)
)
_HELD = (
    sa.select(*jobs.c["id", "tenant", "priority", "step", "steps", "replica_id"])
    .where(has_status("running"))
    .order_by(jobs.c.claimed_at)
)


def workers(db: Database) -> list[Worker]:
    with db.connect() as connection:
        rows = connection.execute(_REPLICAS.order_by(replicas.c.id)).all()
        running = connection.execute(_HELD).all()
    models = {pool.name: pool.model for pool in pools.describe(db)}
    by_worker, held = defaultdict[str, list[Row]](list), defaultdict[str, list[HeldJob]](list)
    for row in rows:
        by_worker[row.worker].append(row)
    for job in running:
        progress = Progress(step=job.step, steps=job.steps)
        held[job.replica_id].append(HeldJob(**job._asdict(), progress=progress))
    return [_worker(rows, held, models) for rows in by_worker.values()]


def set_drained(db: Database, name: str, drained: bool) -> Worker:
    """Every claim checks for a drain, so the change holds from this moment on."""
    if "\0" not in name:
        known = sa.select(replicas.c.worker).filter_by(worker=name)
        start = db.insert(drains).from_select(["worker"], known).on_conflict_do_nothing()
        with db.connect() as connection:
            connection.execute(start if drained else drains.delete().filter_by(worker=name))
    for worker in workers(db):
        if worker.name == name:
            return worker
    raise NotFound(f"There is no live worker {brief(name)}; GET /admin/workers lists them")


def _worker(rows: list[Row], held: dict[str, list[HeldJob]], models: dict[str, str]) -> Worker:
    """`rows` has one row for each of the worker's replicas in each of its pools."""
    first, own = rows[0], {row.id: _replica(row, held[row.id]) for row in rows}
    names = sorted({row.pool for row in rows}, key=lambda pool: (pool != first.home, pool))
    busy = any(replica.jobs for replica in own.values())
    return Worker(
        name=first.worker,
        pools=names,
        model=models.get(names[0]),
        drain=("draining" if busy else "drained") if first.drained else None,
        replicas=list(own.values()),
        started_at=first.started_at,
        seen_at=max(row.seen_at for row in rows),
    )


def _replica(row: Row, held: list[HeldJob]) -> Replica:
    fields: dict[str, Any] = row._asdict() | {"jobs": held}
    return Replica(**fields | {"state": "idle" if row.state == "woken" else row.state})
