"""A pool is one model: binding pools, routing requests to them, and their measured pace."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from ...spec.card import ModelCard
from ...spec.errors import CannotServe, InvalidRequest
from ...spec.job import DEFAULT_POOL, Pool
from ...spec.jsontext import brief
from ...spec.request import JobRequest
from ..db.database import Database, now
from ..db.tables.queue import has_status, jobs, lanes, pools, replica_pools
from ..queue import batch_counts
from ..queue.transitions import Row
from . import replicas
from .replicas import IN_POOLS, IS_LIVE, IS_READY, Member

# The weight of the newest job in a pool's moving means.
_NEWEST = 0.25
_CARDS_FRESH_SECONDS = 0.5


def binding_of(card: ModelCard) -> str:
    """What the workers of a pool must agree on."""
    revision = f" at revision {card.revision}" if card.revision else ""
    policy = "required" if card.guardrails_required else "on" if card.guardrails else "off"
    return f"{card.name}{revision} with guardrails {policy}"


def join(db: Database, card: ModelCard, members: Sequence[Member], *, rebind: bool = False) -> None:
    """Bind a worker's pools to its model, or refuse the worker, and enrol its replicas."""
    binding = binding_of(card)
    with db.transaction() as connection:
        db.lock(connection, "pools")
        for name in members[0].pools:
            bound = connection.scalar(sa.select(pools.c.binding).where(pools.c.name == name))
            if bound not in (None, binding):
                if not rebind and (reason := _in_use(connection, name)):
                    raise CannotServe(
                        f"Pool {name} is bound to {bound} and has {reason}; this worker has "
                        f"{binding}. Choose another pool with --pool, or pass --rebind to move "
                        "the pool and its queued single jobs to this model"
                    )
                _unbind(connection, name)
            values = {"binding": binding, "card": card.model_dump_json()}
            insert = db.insert(pools).values(name=name, bound_at=now(), **values)
            connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=values))
            batch_counts.pin(connection, name, binding, card)
        for member in members:
            replicas.enrol(db, connection, member)


def lost_pools(db: Database, member: Member) -> list[str]:
    """Those of a replica's pools that are no longer bound to its model."""
    with db.connect() as connection:
        kept = connection.scalars(sa.select(pools.c.name).where(pools.c.binding == member.binding))
        return sorted(set(member.pools) - set(kept))


def describe(db: Database) -> list[Pool]:
    with db.connect() as connection:
        rows = connection.execute(sa.select(pools, READY_REPLICAS).order_by(pools.c.name)).all()
    cards = [ModelCard.model_validate_json(row.card) for row in rows]
    return [
        Pool(
            name=row.name,
            model=card.name,
            revision=card.revision,
            guardrails=card.guardrails,
            bound_at=row.bound_at,
            replicas=row.ready,
        )
        for row, card in zip(rows, cards, strict=True)
    ]


READY_REPLICAS = (
    sa.select(sa.func.count())
    .select_from(IN_POOLS)
    .where(replica_pools.c.pool == pools.c.name, IS_READY)
    .scalar_subquery()
    .label("ready")
)


@dataclass(frozen=True)
class Pace:
    """How long a pool's recent jobs took."""

    work: float
    busy_seconds: float
    finish_seconds: float
    """From leaving the GPU to the result."""

    @classmethod
    def of(cls, row: Row) -> "Pace | None":
        if row.mean_work is None:
            return None
        return cls(row.mean_work, row.mean_busy_seconds, row.mean_finish_seconds)

    def seconds(self, work: float | None) -> float:
        """A replica's time for that much work, or for the usual job."""
        return self.busy_seconds * (work / self.work if work else 1)


def record_pace(db: Database, member: Member, pool: str, job: Pace) -> None:
    measured = {
        pools.c.mean_work: job.work,
        pools.c.mean_busy_seconds: job.busy_seconds,
        pools.c.mean_finish_seconds: job.finish_seconds,
    }
    means = {
        mean: sa.func.coalesce(mean * (1 - _NEWEST) + value * _NEWEST, value)
        for mean, value in measured.items()
    }
    update = pools.update().where(pools.c.name == pool, pools.c.binding == member.binding)
    with db.connect() as connection:
        connection.execute(update.values(means))


class Router:
    """Finds a request's pool and that pool's card, from a copy that is briefly kept."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._cards: dict[str, ModelCard] = {}
        self._fresh_until = 0.0

    def route(self, request: JobRequest) -> tuple[str, ModelCard | None]:
        if time.monotonic() < self._fresh_until:
            try:
                return _route(request, self._cards)
            except InvalidRequest:
                pass  # The pool may have been bound this instant.
        preferred = READY_REPLICAS == 0, pools.c.name != DEFAULT_POOL, pools.c.name
        query = sa.select(pools.c.name, pools.c.card).order_by(*preferred)
        with self._db.connect() as connection:
            rows = connection.execute(query).all()
        self._cards = {name: ModelCard.model_validate_json(card) for name, card in rows}
        self._fresh_until = time.monotonic() + _CARDS_FRESH_SECONDS
        return _route(request, self._cards)


def _route(request: JobRequest, cards: dict[str, ModelCard]) -> tuple[str, ModelCard | None]:
    pool, model = request.pool, request.model
    if pool not in (None, DEFAULT_POOL, *cards):
        raise InvalidRequest(
            f"pool: {brief(pool)} does not exist; use {', '.join(sorted({DEFAULT_POOL, *cards}))}, "
            f"or start a worker with --pool {pool}"
        )
    if model is None:
        return pool or DEFAULT_POOL, cards.get(pool or DEFAULT_POOL)
    for name, card in cards.items():
        if card.name == model and pool in (None, name):
            return name, card
    served = ", ".join(f"{card.name} (pool {name})" for name, card in cards.items())
    raise InvalidRequest(
        f"model: {brief(model)} is not served{f' in pool {pool}' if pool else ''}; "
        + (f"use one of {served}" if served else "no worker has started yet, so leave it out")
    )


def _in_use(connection: sa.Connection, name: str) -> str | None:
    live = sa.exists().select_from(IN_POOLS).where(replica_pools.c.pool == name, IS_LIVE)
    if connection.scalar(sa.select(live)):
        return "a live worker"
    queued = sa.exists().where(
        lanes.c.pool == name, sa.exists().where(jobs.c.lane_id == lanes.c.id, has_status("queued"))
    )
    running = sa.exists().where(has_status("running"), jobs.c.pool == name)
    return "unfinished jobs" if connection.scalar(sa.select(queued | running)) else None


def _unbind(connection: sa.Connection, name: str) -> None:
    # A worker that has other pools lives on, and must no longer count as one of this pool's.
    connection.execute(replica_pools.delete().where(replica_pools.c.pool == name))
    connection.execute(pools.delete().where(pools.c.name == name))
