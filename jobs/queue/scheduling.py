"""Which job runs next: by priority, then by fair shares of GPU seconds, then by age.

Shares use start-time fair queuing. In virtual time, a tenant's next job starts when its last one
ended or when any tenant's latest job started, whichever is later, so idling earns no credit.
The earliest start goes first. A tenant's lanes share its turns in the same way.

A priority that waits for higher ones earns credit, and goes first once that covers its next job.

In a pool with several layouts, a replica chooses among the jobs that fleet/dispatch.py gives it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import sqlalchemy as sa

from ...spec.admission import Size, size_limit
from ...spec.card import ModelCard
from ...spec.job import PRIORITIES
from ...spec.request import Priority
from ...spec.teams import Team
from ..db.database import Database, Row, greatest, now
from ..db.lanes import MAY_RUN, OVER_BUDGET, head_of, limit_values
from ..db.tables import JobRecord, drains, jobs, lanes, pools, shares
from ..errors import DatabaseUnavailable
from ..fleet.pace import Pace
from ..fleet.pools import parse_card
from ..fleet.replicas import POLL_SECONDS, ReplicaInfo, has_another_layout, one_is_free, record_team
from . import mixed_pools, sharing, transitions
from .mixed_pools import Offer
from .transitions import Ticket

NORMAL_SHARE = 0.25
"""Waiting `normal` jobs get at least this share of the time that `bulk` jobs leave."""

# A job is charged this much until its pool has measured one. Every charge is settled afterwards.
_GUESS_SECONDS = 1.0
# A claim gives up after losing this many races for a lane's job, and the next poll tries again.
_MOST_RACES = 16


@dataclass(frozen=True)
class Claim:
    """A job that a replica has just taken, and what its tenant was charged in advance."""

    job: JobRecord
    card: ModelCard
    """The pool's card, which knows the memory of its largest replica."""
    size_limit: Size | None
    """The replica leaves jobs above this size to a larger one."""
    charged: float
    """The GPU seconds that the job was expected to take."""
    credit_rates: Mapping[str, float]
    """What each of its GPU seconds adds to the credit of each priority."""
    team: Team | None = None
    """The ranks that a wide job takes, on an elastic node."""

    @property
    def ticket(self) -> Ticket:
        return Ticket(self.job.id, self.job.attempt_number)


def open_lane(db: Database, pool: str, priority: str, tenant: str, batch: str = "") -> int:
    """Return the id of a lane, and make the lane if there is none."""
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
    preempting_in: Sequence[str] | None = None,
    vacancy: sharing.Vacancy | None = None,
) -> Claim | None:
    """Take the next job of the replica's first pool that has one.

    With `preempting_in`, search only those pools, and only for a job to pause a bulk job for.
    With a `vacancy`, take the next job only if it fills that.
    """
    least_shares: dict[Priority, float] = {"bulk": bulk_share, "normal": NORMAL_SHARE}
    preempting = preempting_in is not None
    idle = not preempting and vacancy is None
    pool_names = replica.pools if preempting_in is None else preempting_in
    for name in pool_names:
        pool = _pool_to_serve(db, replica, name)
        if pool is None:
            continue
        card = parse_card(pool.card)
        limit = size_limit(replica.capacity, card.capacity)
        lost_lanes: list[int] = []
        for _ in range(_MOST_RACES):
            waiting, offered = _lanes_for(db, replica, pool, lost_lanes, idle=idle)
            lane = _choose(waiting, pool, replica.gpus, least_shares, preempting)
            if lane is None:
                break
            job_id, team = offered.get(lane.lane_id, Offer())
            if vacancy:
                job_id, team = job_id or lane.head, None
                if not sharing.fills(db, vacancy, job_id):
                    return None
            origin = provenance | team.provenance if team else provenance
            if job := transitions.claim(db, replica, lane.lane_id, origin, limit, job_id):
                cost = _expected_seconds(pool, job.work, replica.gpus)
                rates = _credit_rates(job.priority, waiting, least_shares)
                claimed = Claim(job, card, limit, cost, rates, team)
                if team:
                    with suppress(DatabaseUnavailable):  # The node itself still knows the team.
                        record_team(db, replica.worker, team, job)
                _charge(db, claimed, pool, _tenant_clock(waiting, job.priority))
                return claimed
            if job_id is None:  # Other replicas have taken or locked all of the lane's jobs.
                lost_lanes.append(lane.lane_id)
    return None


def settle(db: Database, claim: Claim, gpu_seconds: float) -> None:
    """Replace a claim's estimate with what the attempt really took."""
    difference = gpu_seconds - claim.charged
    with db.connect() as connection:
        for statement in _SETTLE:
            connection.execute(statement, _accounts_of(claim.job) | {"seconds": difference})
        _add_credit(connection, claim.job.pool, claim.credit_rates, difference)


def pools_to_preempt(db: Database, replica: ReplicaInfo) -> set[str]:
    """Return the replica's pools with a waiting interactive job that no other should take."""
    values = {"pools": replica.pools, "layout": replica.layout}
    with db.connect() as connection:
        found = connection.execute(_POOLS_TO_PREEMPT, values).all()

    def is_dispatched_here(name: str) -> bool:
        pool = _pool_to_serve(db, replica, name)
        if pool is None:
            return False
        waiting, _ = _lanes_for(db, replica, pool, [], idle=False)
        return any(lane.priority == "interactive" for lane in waiting)

    return {name for name, mixed in found if not mixed or is_dispatched_here(name)}


def has_work(db: Database, replica: ReplicaInfo) -> bool:
    """Return whether a job waits that the replica could claim, now or after its backoff."""
    for name in replica.pools:
        pool = _pool_to_serve(db, replica, name)
        if pool is None:
            continue
        limit = size_limit(replica.capacity, parse_card(pool.card).capacity)
        head = head_of(lanes.c.id, due=False, limited=limit is not None).correlate(lanes)
        waiting = sa.select(lanes.c.id).where(lanes.c.pool == name, MAY_RUN, head.exists())
        with db.connect() as connection:
            if connection.execute(waiting.limit(1), limit_values(limit)).first():
                return True
    return False


def _pool_to_serve(db: Database, replica: ReplicaInfo, name: str) -> Row | None:
    """Return the pool's row, unless the pool has another binding or the worker is drained."""
    values = {
        "pool": name,
        "binding": replica.binding,
        "worker": replica.worker,
        "layout": replica.layout,
    }
    with db.connect() as connection:
        return connection.execute(_POOL_TO_SERVE, values).first()


def _lanes_for(
    db: Database, replica: ReplicaInfo, pool: Row, skip: list[int], *, idle: bool
) -> tuple[Sequence[Row], Mapping[int, Offer]]:
    """Return the lanes that the replica may claim from, and any jobs dispatched to it in them."""
    limit = size_limit(replica.capacity, parse_card(pool.card).capacity)
    waiting = _in_turn(next_lanes(db, pool.name, limit, skip))
    if not (waiting and pool.mixed):
        return waiting, {}
    offered = mixed_pools.offers(db, replica, pool, waiting, idle=idle)
    return [lane for lane in waiting if lane.lane_id in offered], offered


def _in_turn(waiting: Sequence[Row]) -> list[Row]:
    """Sort lanes by their virtual start times. Job ids sort by age, so the older wins a tie."""
    clocks: dict[str, float] = {
        priority: _tenant_clock(waiting, priority) for priority in PRIORITIES
    }
    return sorted(waiting, key=lambda lane: (max(lane.served, clocks[lane.priority]), lane.head))


def _choose(
    waiting: Sequence[Row],
    pool: Row,
    gpus: int,
    least_shares: Mapping[Priority, float],
    preempting: bool,
) -> Row | None:
    """Return the lane to claim from. `waiting` must be in the order of the lanes' turns.

    A lower priority goes first if its credit covers its next job. Otherwise the highest does.
    """
    best: dict[str, Row] = {}
    for candidate in waiting:
        best.setdefault(candidate.priority, candidate)
    if preempting:
        if "interactive" not in best:
            return None
        best.pop("bulk", None)
    for priority, share in least_shares.items():
        lane = best.get(priority)
        if lane and share and _credit(pool, priority) >= _expected_seconds(pool, lane.work, gpus):
            return lane
    for priority in PRIORITIES:
        if priority in best:
            return best[priority]
    return None


def _tenant_clock(waiting: Sequence[Row], priority: str) -> float:
    """Return a priority's virtual time, which is the latest start of any waiting tenant."""
    return max((lane.started for lane in waiting if lane.priority == priority), default=0.0)


def _credit(pool: Row, priority: str) -> float:
    credit: float = getattr(pool, f"{priority}_credit", 0)
    return credit


def _credit_rates(
    running: Priority, waiting: Sequence[Row], least_shares: Mapping[Priority, float]
) -> dict[str, float]:
    """Return what each GPU second of a job adds to the credit of each priority.

    Lower priorities that wait earn credit, and the job's own spends it if higher ones wait.
    """
    waiting_priorities = {lane.priority for lane in waiting}
    position = PRIORITIES.index(running)
    higher, lower = PRIORITIES[:position], PRIORITIES[position + 1 :]
    rates: dict[str, float] = {}
    for priority, share in least_shares.items():
        if priority in lower and priority in waiting_priorities:
            rates[priority] = share / (1 - share)
    if waiting_priorities.intersection(higher):
        rates[running] = -1
    return rates


def _expected_seconds(pool: Row, work: float | None, gpus: int) -> float:
    pace = Pace.of(pool)
    return gpus * (pace.seconds(work) if pace else _GUESS_SECONDS)


def _charge(db: Database, claim: Claim, pool: Row, clock: float) -> None:
    """Charge a job's expected time in advance, so that replicas which claim meanwhile see it."""
    job = claim.job
    # This is not part of the claim's statement, so that no shared row stays locked if this process
    # freezes. A lost charge only makes one job free.
    with suppress(DatabaseUnavailable), db.connect() as connection:
        for statement in _CHARGE:
            values = {"clock": clock, "seconds": claim.charged}
            connection.execute(statement, _accounts_of(job) | values)
        _add_credit(connection, job.pool, claim.credit_rates, claim.charged)
        credit = _credit(pool, job.priority)
        if credit and job.priority not in claim.credit_rates:
            # Nothing holds this priority back any more, so it has nothing to make up for.
            _add_credit(connection, job.pool, {job.priority: -1}, credit)


def _add_credit(
    connection: sa.Connection, pool: str, rates: Mapping[str, float], seconds: float
) -> None:
    sums = {}
    for priority, rate in rates.items():
        if rate:
            credit = pools.c[f"{priority}_credit"]
            sums[credit] = credit + rate * seconds
    if sums:
        connection.execute(pools.update().filter_by(name=pool).values(sums))


def _accounts_of(job: JobRecord) -> dict[str, Any]:
    """Return the parameters by which `_CHARGE` and `_SETTLE` find a job's share and lane."""
    return {
        "job_pool": job.pool,
        "job_priority": job.priority,
        "job_tenant": job.tenant,
        "job_lane_id": job.lane_id,
    }


def next_lanes(db: Database, pool: str, limit: Size | None, skip: list[int]) -> Sequence[Row]:
    """Return a row for each of the pool's shares that has a job to claim.

    A row has the share's columns, its next `lane_id`, and that lane's `head` job with its `work`.
    Lanes in `skip` and jobs above `limit` are passed over.
    """
    query = _next_lanes_query(limit is not None, bool(skip))
    with db.connect() as connection:
        values = {"pool": pool, "skip": skip} | limit_values(limit)
        return connection.execute(query, values).all()


@cache
def _next_lanes_query(limited: bool, skipping: bool) -> sa.Select[Any]:
    """Return the query of `next_lanes`, which takes each share's least served lane.

    An index gives that lane directly, so the cost grows with tenants, and not with batches or jobs.
    """
    head = head_of(lanes.c.id, limited=limited).correlate(lanes).scalar_subquery()
    of_share = (lanes.c[key.name] == key for key in shares.primary_key)
    first = sa.select(head).select_from(lanes).where(*of_share, lanes.c.open, head.is_not(None))
    if skipping:
        first = first.where(lanes.c.id.not_in(sa.bindparam("skip", expanding=True)))
    first = first.order_by(lanes.c.served, lanes.c.id).limit(1).correlate(shares)
    # Materializing makes the planner look each job up by its id, and never join all jobs.
    heads = (
        sa.select(shares, first.scalar_subquery().label("head"))
        .where(shares.c.pool == sa.bindparam("pool"), shares.c.tenant.not_in(OVER_BUDGET))
        .cte()
        .prefix_with("MATERIALIZED")
    )
    of_head = (
        sa.select(column).where(jobs.c.id == heads.c.head).scalar_subquery().label(column.name)
        for column in (jobs.c.lane_id, jobs.c.work)
    )
    return sa.select(heads, *of_head).where(heads.c.head.is_not(None))


_POOL_TO_SERVE = sa.select(pools, has_another_layout(pools.c.name).label("mixed")).where(
    pools.c.name == sa.bindparam("pool"),
    pools.c.binding == sa.bindparam("binding"),
    ~sa.exists().where(drains.c.worker == sa.bindparam("worker")),
)

_HEAD_SINCE = (
    sa.select(jobs.c.created_at)
    .where(jobs.c.id == head_of(lanes.c.id).correlate(lanes).scalar_subquery())
    .correlate(lanes)
    .scalar_subquery()
)
_MIXED = has_another_layout(lanes.c.pool)
_POOLS_TO_PREEMPT = (
    sa.select(lanes.c.pool, _MIXED)
    .distinct()
    .where(
        lanes.c.pool.in_(sa.bindparam("pools", expanding=True)),
        MAY_RUN,
        lanes.c.priority == "interactive",
        # A free replica that has not taken the job within a few polls is too small for it.
        sa.case((one_is_free(lanes.c.pool) & ~_MIXED, now(-3 * POLL_SECONDS)), else_=now())
        >= _HEAD_SINCE,
    )
)

# A job is charged to its tenant's share, and then to its lane.
_SECONDS, _CLOCK = (sa.bindparam(name, type_=sa.Double) for name in ("seconds", "clock"))
_ITS_SHARE = sa.and_(*(key == sa.bindparam(f"job_{key.name}") for key in shares.primary_key))
# A restore while the job runs may give its lane's id to another tenant.
_ITS_LANE = sa.and_(
    lanes.c.id == sa.bindparam("job_lane_id"), lanes.c.tenant == sa.bindparam("job_tenant")
)
_LANE_SERVED = sa.select(lanes.c.served).where(_ITS_LANE).scalar_subquery()
_LANE_CLOCK = sa.select(shares.c.lane_clock).where(_ITS_SHARE).scalar_subquery()
_CHARGE = (
    shares.update()
    .where(_ITS_SHARE)
    .values(
        started=greatest(shares.c.served, _CLOCK),
        served=greatest(shares.c.served, _CLOCK) + _SECONDS,
        lane_clock=greatest(shares.c.lane_clock, _LANE_SERVED),
    ),
    lanes.update().where(_ITS_LANE).values(served=_LANE_CLOCK + _SECONDS),
)
_SETTLE = (
    shares.update().where(_ITS_SHARE).values(served=shares.c.served + _SECONDS),
    lanes.update().where(_ITS_LANE).values(served=lanes.c.served + _SECONDS),
)
