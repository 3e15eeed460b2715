"""A batch is pinned to one model, and to the content of each adapter that it uses.

Its lane is open only while its pool serves those.
"""

from collections.abc import Collection

import sqlalchemy as sa

from ...spec.binding import pin_to, satisfies
from ...spec.card import ModelCard
from ..db.tables import NOT_COMPLETED, batches, lanes, pools

_BINDINGS = sa.select(
    batches.c.pool, pools.c.binding.label("served"), batches.c.binding.label("pinned")
).join_from(batches, pools, pools.c.name == batches.c.pool)


def pin(connection: sa.Connection, pool: str, binding: str, card: ModelCard) -> None:
    """Pin a pool's new batches to its model, and close the lanes of those pinned to another."""
    unpinned = batches.update().where(batches.c.pool == pool, batches.c.binding.is_(None))
    # Rows that came before the pool's first worker may use any of its adapters.
    key = sa.case((batches.c.total > 0, binding), else_=pin_to(binding))
    connection.execute(unpinned.values(binding=key, model=card.name, revision=card.revision))
    set_lanes(connection, NOT_COMPLETED & (batches.c.pool == pool))


def pin_adapters(connection: sa.Connection, batch_id: int, names: Collection[str]) -> None:
    """Add the adapters of a batch's new rows to its pin. The caller must hold the pools' lock."""
    this_batch = batches.c.id == batch_id
    if bindings := connection.execute(_BINDINGS.where(this_batch)).first():
        key = pin_to(bindings.served, names, earlier=bindings.pinned)
        connection.execute(batches.update().where(this_batch).values(binding=key))


def set_lanes(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Open the lanes of those batches that may run, and close the others.

    Claims consider every open lane, so a completed batch's is closed too. The caller must hold the
    pools' lock if a lane may open.
    """
    differing = _BINDINGS.where(which, pools.c.binding != batches.c.binding).distinct()
    unsatisfied = [
        (row.pool, row.pinned)
        for row in connection.execute(differing)
        if not satisfies(row.served, row.pinned)
    ]
    rebound: sa.ColumnElement[bool] = sa.false()
    if unsatisfied:
        rebound = sa.tuple_(batches.c.pool, batches.c.binding).in_(unsatisfied)
    may_run = sa.exists().where(
        batches.c.lane_id == lanes.c.id,
        batches.c.state == "active",
        batches.c.completed_at.is_(None),
        ~rebound,
    )
    their_lanes = lanes.c.id.in_(sa.select(batches.c.lane_id).where(which))
    connection.execute(
        lanes.update().where(their_lanes, lanes.c.open != may_run).values(open=may_run)
    )
