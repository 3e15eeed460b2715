"""Whether a pool has a replica that can take its waiting jobs, and why not."""

from dataclasses import dataclass
from typing import get_args

import sqlalchemy as sa

from ...spec.admin import Shortage, UnservedPool
from ...spec.admission import Size, fits, size_limit
from ..db.database import Database
from ..db.lanes import MAY_RUN, head_of, too_large_for
from ..db.tables import lanes, pools, replica_pools, replicas
from .pools import parse_card
from .replicas import IN_POOLS, IS_DRAINED, IS_LIVE, IS_READY, parse_capacity

# Tenants read the first part of each, so it names no worker. The second is for operators.
_EXPLANATIONS: dict[Shortage, tuple[str, str]] = {
    "too_large": (
        "the replicas that are ready have too little memory",
        "Bring the larger replica back, or start a worker with --rebind if it is gone for good",
    ),
    "starting": ("its replicas are still starting", "The worker's log shows how far it is"),
    "unwell": ("its replicas are unwell", "`reelq workers` shows the cause"),
    "drained": ("its workers are drained", "Resume one with `reelq workers resume NAME`"),
    "stopping": ("its workers are stopping", "Start another"),
    "lost": ("its workers are lost", "Look at their logs, and start them again"),
    "no_worker": ("it has no worker", "Start one with `reelq worker MODEL --pool {pool}`"),
}

_STANDING = sa.case(
    (IS_READY, "ready"), (~IS_LIVE, "lost"), (IS_DRAINED, "drained"), else_=replicas.c.state
)
_EACH = (
    sa.select(_STANDING.label("standing"), replicas.c.capacity)
    .select_from(IN_POOLS)
    .where(replica_pools.c.pool == sa.bindparam("pool"))
    .subquery()
)
_CARD = sa.select(pools.c.card).where(pools.c.name == sa.bindparam("pool"))
_KINDS = sa.select(_EACH, sa.func.count().label("replicas")).group_by(*_EACH.c)
_HAS_JOBS = head_of(lanes.c.id, due=False).correlate(lanes).scalar_subquery().is_not(None)
_POOLS_WITH_JOBS = sa.select(lanes.c.pool).where(MAY_RUN, _HAS_JOBS).distinct()


@dataclass(frozen=True)
class Coverage:
    """What the ready replicas of one pool can take."""

    pool: str
    replicas: int
    limits: frozenset[Size | None]
    """The largest job that each kind of ready replica takes. None stands for any job."""
    shortage: Shortage
    """Why a job waits if it is within none of the limits."""

    def warning_for(self, size: Size) -> str | None:
        if any(limit is None or fits(size, limit) for limit in self.limits):
            return None
        reason, _ = _EXPLANATIONS[self.shortage]
        return f"This job waits, since no replica of pool {self.pool} can take it: {reason}"


def coverage_of(connection: sa.Connection, pool: str) -> Coverage:
    kinds = connection.execute(_KINDS, {"pool": pool}).all()
    if not (ready := [kind for kind in kinds if kind.standing == "ready"]):
        standings = {"no_worker", *(kind.standing for kind in kinds)}
        shortage = next(each for each in get_args(Shortage) if each in standings)
        return Coverage(pool, 0, frozenset(), shortage)
    card = connection.scalar(_CARD, {"pool": pool})
    largest = parse_card(card).capacity if card else None
    limits = frozenset(size_limit(parse_capacity(kind.capacity), largest) for kind in ready)
    return Coverage(pool, sum(kind.replicas for kind in ready), limits, "too_large")


def unserved_pools(db: Database) -> list[UnservedPool]:
    """The pools in which a job is free to run, and waits because no replica can take it."""
    with db.connect() as connection:
        names = sorted(connection.scalars(_POOLS_WITH_JOBS))
        coverages = [coverage_of(connection, name) for name in names]
        return [_describe(each) for each in coverages if _leaves_a_job(connection, each)]


def _leaves_a_job(connection: sa.Connection, coverage: Coverage) -> bool:
    if None in coverage.limits or not coverage.limits:
        return not coverage.limits
    too_large = too_large_for(filter(None, coverage.limits))
    lane = sa.select(lanes.c.id).where(lanes.c.pool == coverage.pool, MAY_RUN, too_large)
    return connection.execute(lane.limit(1)).first() is not None


def _describe(coverage: Coverage) -> UnservedPool:
    pool, (reason, remedy) = coverage.pool, _EXPLANATIONS[coverage.shortage]
    message = f"Jobs are waiting in pool {pool}, and {reason}. {remedy.format(pool=pool)}"
    return UnservedPool(pool=pool, cause=coverage.shortage, message=message)
