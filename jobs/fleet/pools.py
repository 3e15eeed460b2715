"""A pool is the replicas that serve one model. Its first worker binds it to that model."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import sqlalchemy as sa

from ...spec.admission import largest_size
from ...spec.binding import binding_of, describe_binding
from ...spec.card import ModelCard
from ...spec.errors import CannotServe
from ...spec.job import Pool
from ..db.database import Database, now
from ..db.tables import batches, has_status, jobs, lanes, paces, pools, replica_pools
from . import pins, replicas
from .replicas import IN_POOLS, IS_LIVE, IS_READY, ReplicaInfo


@lru_cache(64)
def parse_card(document: str) -> ModelCard:
    return ModelCard.model_validate_json(document)


def join(
    db: Database, card: ModelCard, joining: Sequence[ReplicaInfo], *, rebind: bool = False
) -> None:
    """Bind a worker's pools to its model, or refuse the worker, and enrol its replicas."""
    with db.transaction() as connection:
        db.lock(connection, "pools")
        replicas.take_name(db, connection, joining[0])
        _adopt_path_binding(connection, card)
        for name in joining[0].pools:
            _bind(db, connection, name, card, joining, rebind)
        for replica in joining:
            replicas.enrol(db, connection, replica)


def _bind(
    db: Database,
    connection: sa.Connection,
    name: str,
    card: ModelCard,
    joining: Sequence[ReplicaInfo],
    rebind: bool,
) -> None:
    """Store a pool's binding and card. The card gets the capacity of the largest replica."""
    binding = binding_of(card)
    capacities = [replica.capacity for replica in joining]
    if pool := connection.execute(sa.select(pools).filter_by(name=name)).first():
        bound = parse_card(pool.card)
        if pool.binding != binding:
            reason = None if rebind else _why_in_use(connection, name)
            if reason:
                raise CannotServe(
                    f"Pool {name} is bound to {describe_binding(pool.binding, bound.name)} and has "
                    f"{reason}; this worker has {describe_binding(binding, card.name)}. Choose "
                    "another pool with --pool, or pass --rebind to move the pool and its queued "
                    "single jobs to this model"
                )
            _unbind(connection, name)
        elif not rebind:
            # Requests name a folder by the path that the pool's first worker gave.
            served_names = tuple(dict.fromkeys([*bound.served_names, *card.served_names]))
            card = card.model_copy(update={"name": bound.name, "served_names": served_names})
            capacities.append(bound.capacity)
    known = [capacity for capacity in capacities if capacity]
    largest = max(known, key=lambda capacity: prod(largest_size(capacity)), default=None)
    card = card.model_copy(update={"capacity": largest})
    values = {"binding": binding, "card": card.model_dump_json()}
    insert = db.insert(pools).values(name=name, bound_at=now(), **values)
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=values))
    pins.pin(connection, name, binding, card)


def _adopt_path_binding(connection: sa.Connection, card: ModelCard) -> None:
    """Give a folder's fingerprint to pools and batches that know it only by its path.

    Those were stored before migration 0008.
    """
    if card.fingerprint and card.name.startswith("/"):
        card = card.model_copy(update={"adapters": (), "negative_prompt": ""})
        by_path = binding_of(card.model_copy(update={"fingerprint": None}))
        for table in (pools, batches):
            update = table.update().filter_by(binding=by_path)
            connection.execute(update.values(binding=binding_of(card)))


def bindings(db: Database, names: Sequence[str]) -> dict[str, str]:
    """Return the binding of each of these pools that exists."""
    query = sa.select(pools.c.name, pools.c.binding).where(pools.c.name.in_(names))
    with db.connect() as connection:
        return dict(connection.execute(query).all())


def revision_of(db: Database, names: Sequence[str], model: str) -> str | None:
    """Return the hub commit of `model` in the first of these pools that is bound to it."""
    query = sa.select(pools.c.name, pools.c.card).where(pools.c.name.in_(names))
    with db.connect() as connection:
        if not sa.inspect(connection).has_table(pools.name):  # No migration has run yet.
            return None
        cards = {name: parse_card(card) for name, card in connection.execute(query)}
    for name in names:
        card = cards.get(name)
        if card and (card.base or card.name) == model:
            return card.revision
    return None


def describe(db: Database) -> list[Pool]:
    """Return every pool, with its model and its number of ready replicas."""
    with db.connect() as connection:
        rows = connection.execute(sa.select(pools, READY_REPLICAS).order_by(pools.c.name)).all()
    cards = [parse_card(row.card) for row in rows]
    return [
        Pool(
            name=row.name,
            model=card.name,
            revision=card.revision,
            guardrails=card.guardrails,
            adapters=[adapter.name for adapter in card.adapters],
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


def _why_in_use(connection: sa.Connection, name: str) -> str | None:
    """Return what keeps a pool from being bound to another model, if anything does."""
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
    connection.execute(paces.delete().where(paces.c.pool == name))
    connection.execute(pools.delete().where(pools.c.name == name))
