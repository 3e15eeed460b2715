"""Which job runs next: priority, then fair shares of GPU seconds, then age.

Shares use start-time fair queuing. A tenant's next job starts, in virtual time, when its last one
ended or when the latest job of any rival started, whichever is later, so idling banks no credit.
The earliest start goes first. A tenant's lanes share its turns in the same way.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from ...spec.job import PRIORITIES
from ..db.database import Database, Row, greatest
from ..db.lanes import head_of
from ..db.tables import jobs, lanes, pools, shares
from ..errors import DatabaseAway
from ..fleet.pace import Pace
from ..fleet.replicas import ReplicaInfo, one_is_free
from . import transitions
from .transitions import Ticket

# Charged for a job until its pool has measured one. Every charge is settled afterwards.
_GUESS_SECONDS = 1.0


@dataclass(frozen=True)
class Claim:
    job: Row
    charged: float
    """GPU seconds that the job was expected to take."""
    credit_rate: float
    """What each of its GPU seconds adds to the pool's bulk credit."""

    @property
    def ticket(self) -> Ticket:
        return Ticket(self.job.id, self.job.attempt)


_IS_OURS = sa.and_(pools.c.binding == sa.bindparam("binding"), lanes.c.open)
_HEAD = head_of(lanes.c.id).correlate(lanes)

# Materialised, so that the planner looks each head up by its id and never joins all jobs.
_lanes = (
    sa.select(
        lanes,
        shares.c.started.label("tenant_started"),
        shares.c.served.label("tenant_served"),
        pools.c.bulk_credit,
        pools.c.mean_work,
        pools.c.mean_busy_seconds,
        pools.c.mean_finish_seconds,
        _HEAD.scalar_subquery().label("head"),
    )
    .join(pools, pools.c.name == lanes.c.pool)
    .join(shares, sa.and_(*(column == lanes.c[column.name] for column in shares.primary_key)))
    .where(lanes.c.pool == sa.bindparam("pool"), _IS_OURS)
    .cte()
    .prefix_with("MATERIALIZED")
)
_WAITING = sa.select(
    _lanes, sa.select(jobs.c.work).where(jobs.c.id == _lanes.c.head).scalar_subquery().label("work")
).where(_lanes.c.head.is_not(None))

_UNSERVED = (
    sa.select(lanes.c.pool)
    .join(pools, pools.c.name == lanes.c.pool)
    .where(_IS_OURS, lanes.c.priority == "interactive", _HEAD.scalar_subquery().is_not(None))
    .where(~one_is_free(lanes.c.pool))
)

# A job is charged to its tenant's share and to its lane.
_ACCOUNTS = {
    shares: sa.and_(*(key == sa.bindparam(f"job_{key.name}") for key in shares.primary_key)),
    lanes: lanes.c.id == sa.bindparam("job_lane_id"),
}
_SECONDS, _CLOCK = (sa.bindparam(name, type_=sa.Double) for name in ("seconds", "clock"))
_CHARGE = [
    table.update()
    .where(row)
    .values(
        started=greatest(table.c.served, _CLOCK), served=greatest(table.c.served, _CLOCK) + _SECONDS
    )
    for table, row in _ACCOUNTS.items()
]
_SETTLE = [
    table.update().where(row).values(served=table.c.served + _SECONDS)
    for table, row in _ACCOUNTS.items()
]


def open_lane(db: Database, pool: str, priority: str, tenant: str, batch: str = "") -> int:
    """The id of a lane, which is made if need be."""
    share = {"pool": pool, "priority": priority, "tenant": tenant}
    query = sa.select(lanes.c.id).filter_by(**share, batch=batch)
    with db.connect() as connection:
        if connection.scalar(query) is None:
            connection.execute(db.insert(shares).values(share).on_conflict_do_nothing())
            lane = db.insert(lanes).values(**share, batch=batch)
            connection.execute(lane.on_conflict_do_nothing())
        lane_id: int = connection.execute(query).scalar_one()
    return lane_id


def claim(
    db: Database,
    replica: ReplicaInfo,
    provenance: dict[str, Any],
    bulk_share: float,
    interactive_in: Sequence[str] | None = None,
) -> Claim | None:
    """Take the next job of the replica's first pool that has one, or only an interactive job."""
    for pool in replica.pools if interactive_in is None else interactive_in:
        with db.connect() as connection:
            waiting = connection.execute(_WAITING, {"pool": pool, "binding": replica.binding}).all()
        for turn in _turns(waiting, replica.gpus, bulk_share):
            if interactive_in is not None and turn.lane.priority != "interactive":
                continue
            if job := transitions.claim(db, replica, turn.lane.id, provenance):
                return _charge(db, job, turn, waiting, replica.gpus, bulk_share)
    return None


def settle(db: Database, claim: Claim, gpu_seconds: float) -> None:
    """Replace a claim's estimate with what the attempt really took."""
    error = gpu_seconds - claim.charged
    with db.connect() as connection:
        for statement in _SETTLE:
            connection.execute(statement, _accounts_of(claim.job) | {"seconds": error})
        if claim.credit_rate:
            _add_credit(connection, claim.job.pool, claim.credit_rate * error)


def unserved_pools(db: Database, replica: ReplicaInfo) -> set[str]:
    """Pools of this model in which an interactive job waits while no replica is free."""
    with db.connect() as connection:
        return set(connection.scalars(_UNSERVED, {"binding": replica.binding}))


@dataclass(frozen=True)
class _Turn:
    lane: Row
    tenant_clock: float
    lane_clock: float
    rank: int


def _turns(waiting: Sequence[Row], gpus: int, bulk_share: float) -> list[_Turn]:
    """Lanes in the order in which to try them."""
    clocks: dict[object, float] = defaultdict(float)
    for lane in waiting:
        tenant = lane.priority, lane.tenant
        clocks[lane.priority] = max(clocks[lane.priority], lane.tenant_started)
        clocks[tenant] = max(clocks[tenant], lane.started)
    turns = [
        _Turn(
            lane,
            tenant_clock=clocks[lane.priority],
            lane_clock=clocks[lane.priority, lane.tenant],
            rank=PRIORITIES.index(lane.priority),
        )
        for lane in waiting
    ]
    turns.sort(
        key=lambda turn: (
            turn.rank,
            max(turn.lane.tenant_served, turn.tenant_clock),
            max(turn.lane.served - turn.lane_clock, 0),
            turn.lane.head,  # ids sort by age
        )
    )
    bulk = next((turn for turn in turns if turn.lane.priority == "bulk"), None)
    if bulk and bulk_share and bulk.lane.bulk_credit >= _expected(bulk.lane, bulk.lane.work, gpus):
        turns.remove(bulk)
        turns.insert(0, bulk)
    return turns


def _charge(
    db: Database, job: Row, turn: _Turn, waiting: Sequence[Row], gpus: int, bulk_share: float
) -> Claim:
    """Charge in advance, so that replicas which claim meanwhile see this job's share."""
    priorities = {lane.priority for lane in waiting}
    rate = 0.0
    if "bulk" in priorities and len(priorities) > 1:
        rate = -1 if job.priority == "bulk" else bulk_share / (1 - bulk_share)
    cost = _expected(turn.lane, job.work, gpus)
    # Apart from the claim, so that no lock on a shared row ever waits for this process. A charge
    # that is lost only makes one job free.
    with suppress(DatabaseAway), db.connect() as connection:
        for statement, clock in zip(_CHARGE, (turn.tenant_clock, turn.lane_clock), strict=True):
            connection.execute(statement, _accounts_of(job) | {"clock": clock, "seconds": cost})
        if rate:
            _add_credit(connection, job.pool, rate * cost)
        elif turn.lane.bulk_credit and job.priority == "bulk":
            # Nothing held it back, so there is nothing left to make up for.
            _add_credit(connection, job.pool, -turn.lane.bulk_credit)
    return Claim(job, cost, rate)


def _expected(lane: Row, work: float | None, gpus: int) -> float:
    pace = Pace.of(lane)
    return gpus * (pace.seconds(work) if pace else _GUESS_SECONDS)


def _accounts_of(job: Row) -> dict[str, Any]:
    return {f"job_{name}": getattr(job, name) for name in ("pool", "priority", "tenant", "lane_id")}


def _add_credit(connection: sa.Connection, pool: str, seconds: float) -> None:
    update = pools.update().where(pools.c.name == pool)
    connection.execute(update.values(bulk_credit=pools.c.bulk_credit + seconds))
