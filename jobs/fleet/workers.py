"""Describes the workers to an operator, and drains or forgets one."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from ...spec.admin import HeldJob, Replica, Worker, Workers
from ...spec.job import Progress
from ...spec.jsontext import brief
from ..db.database import Database, Row
from ..db.tables import drains, has_status, jobs, replica_pools, replicas
from ..errors import Conflict, NotFound
from . import pools
from .coverage import unserved_pools
from .replicas import IN_POOLS, IS_DRAINED, IS_LIVE, IS_SILENT, has_joined, parse_capacity

_OTHER = jobs.alias()
_IS_LENT_TO_OTHER = (
    sa.exists()
    .where(replicas.c.id == jobs.c.replica_id, has_joined(_OTHER))
    .correlate(jobs, _OTHER)
)
_WIDE_JOB = sa.select(jobs.c.id).where(
    has_joined(), has_status("running"), jobs.c.step.is_distinct_from(jobs.c.steps)
)
# A job that has taken all of its steps has left the ranks, and neither pauses nor is paused.
IS_PREEMPTED = sa.and_(
    has_status("running"),
    jobs.c.priority == "bulk",
    jobs.c.step.is_distinct_from(jobs.c.steps),
    sa.exists().where(
        has_status("running", _OTHER),
        sa.or_(_OTHER.c.replica_id == jobs.c.replica_id, _IS_LENT_TO_OTHER),
        _OTHER.c.priority == "interactive",
        _OTHER.c.claimed_at >= jobs.c.claimed_at,
        _OTHER.c.step.is_distinct_from(_OTHER.c.steps),
    ),
)
"""Whether a job is paused while its replica runs an interactive one, alone or in a team."""
_REPLICAS = (
    sa.select(replicas, replica_pools.c.pool, IS_DRAINED.label("drained"), IS_LIVE.label("live"))
    .add_columns(IS_SILENT.label("silent"), _WIDE_JOB.scalar_subquery().label("wide_job"))
    .select_from(IN_POOLS)
    .order_by(replicas.c.id)
)
_HELD = (
    sa.select(*jobs.c["id", "tenant", "priority", "step", "steps", "replica_id"])
    .add_columns(IS_PREEMPTED.label("preempted"))
    .where(has_status("running"))
    .order_by(jobs.c.claimed_at)
)


def describe(db: Database) -> Workers:
    live, lost = _live_and_lost(db)
    working = list(live.values())
    replaced = _with_replacements(list(lost.values()), working)
    return Workers(data=working, lost=replaced, unserved=unserved_pools(db))


def set_drained(db: Database, name: str, drained: bool) -> Worker:
    """Drain or resume a worker. Every claim checks for a drain, so this holds at once."""
    live, lost = _live_and_lost(db)
    if name in live:
        with db.connect() as connection:
            if drained:
                connection.execute(db.insert(drains).values(worker=name).on_conflict_do_nothing())
            else:
                connection.execute(drains.delete().filter_by(worker=name))
        live, lost = _live_and_lost(db)
    if name in live:
        return live[name]
    hint = "it is lost, so start it first" if name in lost else "`reelq workers` lists them"
    raise NotFound(f"There is no live worker {brief(name)}; {hint}")


def forget(db: Database, name: str) -> None:
    """Stop showing a lost worker. Its drain stays, and it is listed again if it comes back."""
    live, lost = _live_and_lost(db)
    if name in live:
        raise Conflict(f"Worker {name} is alive; only a lost worker can be forgotten")
    if name not in lost:
        raise NotFound(f"There is no lost worker {brief(name)}; `reelq workers` lists them")
    with db.connect() as connection:
        connection.execute(replicas.delete().where(replicas.c.worker == name, ~IS_LIVE))


def _with_replacements(lost: list[Worker], live: list[Worker]) -> list[Worker]:
    """Pair lost workers with live ones that have started since, as an unnamed one's restart has.

    A worker that crashed several times over has left several names, and they share one successor.
    """
    # Each live worker stands for a chain of restarts, of which this holds the earliest known.
    earliest = {worker.name: worker for worker in live}
    replacements = {}
    for worker in sorted(lost, key=lambda worker: worker.seen_at, reverse=True):
        for name, first in earliest.items():
            if first.pools[0] == worker.pools[0] and first.started_at >= worker.seen_at:
                replacements[worker.name], earliest[name] = name, worker
                break
    return [
        worker.model_copy(update={"replaced_by": replacements.get(worker.name)}) for worker in lost
    ]


def _live_and_lost(db: Database) -> tuple[dict[str, Worker], dict[str, Worker]]:
    """Return the live workers and the lost ones by name. A lost one has no live replica."""
    with db.connect() as connection:
        rows = connection.execute(_REPLICAS).all()
        running = connection.execute(_HELD).all()
    models = {pool.name: pool.model for pool in pools.describe(db)}
    live, silent = defaultdict[str, list[Row]](list), defaultdict[str, list[Row]](list)
    for row in rows:
        if row.live:
            live[row.worker].append(row)
        else:
            silent[row.worker].append(row)
    held = defaultdict[str, list[HeldJob]](list)
    for job in running:
        progress = Progress(step=job.step, steps=job.steps)
        held[job.replica_id].append(HeldJob(**job._asdict(), progress=progress))
    return (
        {name: _worker(own, held, models) for name, own in live.items()},
        {name: _worker(own, held, models) for name, own in silent.items() if name not in live},
    )


def _worker(rows: list[Row], held: dict[str, list[HeldJob]], models: dict[str, str]) -> Worker:
    """Describe a worker. `rows` has one row for each of its replicas in each of its pools."""
    first = rows[0]
    own = {row.id: _replica(row, held[row.id]) for row in rows}
    # The worker's first pool is listed first.
    names = sorted({row.pool for row in rows}, key=lambda pool: (pool != first.home, pool))
    drain = None
    if first.drained:
        drain = "draining" if any(replica.jobs for replica in own.values()) else "drained"
    return Worker(
        name=first.worker,
        version=first.version,
        pools=names,
        model=models.get(names[0]),
        drain=drain,
        replicas=list(own.values()),
        started_at=first.started_at,
        seen_at=max(row.seen_at for row in rows),
        silent=all(row.silent for row in rows),
    )


def _replica(row: Row, held: list[HeldJob]) -> Replica:
    fields: dict[str, Any] = row._asdict() | {"jobs": held, "elastic": bool(row.elastic_ranks)}
    if capacity := parse_capacity(row.capacity):
        fields["hardware"] = capacity.replica
        fields |= {"memory_mb": capacity.memory >> 20, "job_memory_mb": capacity.free >> 20}
    if row.state == "woken":
        fields["state"] = "idle"
    return Replica(**fields)
