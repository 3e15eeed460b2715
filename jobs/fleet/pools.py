"""A pool is one model: binding pools, routing requests to them, and their measured pace."""

from collections.abc import Sequence

import sqlalchemy as sa

from ...spec.card import ModelCard
from ...spec.errors import CannotServe
from ...spec.job import Pool
from ..db.database import Database, now
from ..db.tables import has_status, jobs, lanes, pools, replica_pools
from . import pins, replicas
from .replicas import IN_POOLS, IS_LIVE, IS_READY, ReplicaInfo


def binding_of(card: ModelCard) -> str:
    """What the workers of a pool must agree on."""
    revision = f" at revision {card.revision}" if card.revision else ""
    policy = "required" if card.guardrails_required else "on" if card.guardrails else "off"
    return f"{card.name}{revision} with guardrails {policy}"


def join(
    db: Database, card: ModelCard, joining: Sequence[ReplicaInfo], *, rebind: bool = False
) -> None:
    """Bind a worker's pools to its model, or refuse the worker, and enrol its replicas."""
    binding = binding_of(card)
    with db.transaction() as connection:
        db.lock(connection, "pools")
        for name in joining[0].pools:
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
            pins.pin(connection, name, binding, card)
        for replica in joining:
            replicas.enrol(db, connection, replica)


def lost_pools(db: Database, replica: ReplicaInfo) -> list[str]:
    """Those of a replica's pools that are no longer bound to its model."""
    with db.connect() as connection:
        kept = connection.scalars(sa.select(pools.c.name).where(pools.c.binding == replica.binding))
        return sorted(set(replica.pools) - set(kept))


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
