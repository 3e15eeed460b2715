"""Whether a pool has a replica that can take its waiting jobs, and why not."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

import sqlalchemy as sa

from ...spec.admin import Shortage, UnservedPool
from ...spec.admission import Size, fits, size_limit
from ..db.database import Database
from ..db.lanes import MAY_RUN, head_of, too_large_for
from ..db.tables import lanes, pools, replica_pools, replicas
from .pools import parse_card
from .replicas import IN_POOLS, STATE, parse_capacity


class _Explanation(NamedTuple):
    reason: str
    """Tenants read this, so it names no worker."""
    remedy: str
    """This is for operators."""


_EXPLANATIONS: dict[Shortage, _Explanation] = {
    "too_large": _Explanation(
        "the replicas that are ready have too little memory",
        "Bring the larger replica back, or start a worker with --rebind if it is gone for good",
    ),
    "starting": _Explanation(
        "its replicas are still starting", "The worker's log shows how far it is"
    ),
    "unwell": _Explanation("its replicas are unwell", "`reelq workers` shows the cause"),
    "draining": _Explanation(
        "its workers are draining", "Resume one with `reelq workers resume NAME`"
    ),
    "drained": _Explanation(
        "its workers are drained", "Resume one with `reelq workers resume NAME`"
    ),
    "stopping": _Explanation("its workers are stopping", "Start another"),
    "lost": _Explanation("its workers are lost", "Look at their logs, and start them again"),
    "no_worker": _Explanation(
        "it has no worker", "Start one with `reelq worker MODEL --pool {pool}`"
    ),
}

_REPLICAS = (
    sa.select(STATE.label("state"), replicas.c.capacity)
    .select_from(IN_POOLS)
    .where(replica_pools.c.pool == sa.bindparam("pool"))
    .subquery()
)
_CARD = sa.select(pools.c.card).where(pools.c.name == sa.bindparam("pool"))
_KINDS = sa.select(_REPLICAS, sa.func.count().label("replicas")).group_by(*_REPLICAS.c)
_HAS_JOBS = head_of(lanes.c.id, due=False).correlate(lanes).scalar_subquery().is_not(None)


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
        """Return why a job of this size waits, or None if a ready replica can take it."""
        if any(limit is None or fits(size, limit) for limit in self.limits):
            return None
        reason = _EXPLANATIONS[self.shortage].reason
        return f"This job waits, since no replica of pool {self.pool} can take it: {reason}"


def coverage_of(connection: sa.Connection, pool: str) -> Coverage:
    kinds = connection.execute(_KINDS, {"pool": pool}).all()
    ready = [kind for kind in kinds if kind.state == "ready"]
    if not ready:
        states = {"no_worker", *(kind.state for kind in kinds)}
        shortage = next(cause for cause in get_args(Shortage) if cause in states)
        return Coverage(pool, 0, frozenset(), shortage)
    card = connection.scalar(_CARD, {"pool": pool})
    largest = parse_card(card).capacity if card else None
    limits = frozenset(size_limit(parse_capacity(kind.capacity), largest) for kind in ready)
    return Coverage(pool, sum(kind.replicas for kind in ready), limits, "too_large")


def unserved_pools(db: Database, tenant: str | None = None) -> list[UnservedPool]:
    """Return the pools in which a job is free to run, but no replica can take it.

    With a `tenant`, only its jobs count, and the messages give no remedy.
    """
    may_run = MAY_RUN if tenant is None else MAY_RUN & (lanes.c.tenant == tenant)
    with_jobs = sa.select(lanes.c.pool).where(may_run, _HAS_JOBS).distinct()
    with db.connect() as connection:
        names = sorted(connection.scalars(with_jobs))
        coverages = [coverage_of(connection, name) for name in names]
        return [
            _describe(coverage, with_remedy=tenant is None)
            for coverage in coverages
            if _is_unserved(connection, coverage, may_run)
        ]


def _is_unserved(
    connection: sa.Connection, coverage: Coverage, may_run: sa.ColumnElement[bool]
) -> bool:
    if not coverage.limits:  # No replica is ready.
        return True
    if None in coverage.limits:  # One of them takes any job.
        return False
    too_large = too_large_for(limit for limit in coverage.limits if limit)
    lane = sa.select(lanes.c.id).where(lanes.c.pool == coverage.pool, may_run, too_large)
    return connection.execute(lane.limit(1)).first() is not None


def _describe(coverage: Coverage, with_remedy: bool) -> UnservedPool:
    pool = coverage.pool
    reason, remedy = _EXPLANATIONS[coverage.shortage]
    message = f"Jobs are waiting in pool {pool}, and {reason}"
    if with_remedy:
        message += f". {remedy.format(pool=pool)}"
    return UnservedPool(pool=pool, cause=coverage.shortage, message=message)
