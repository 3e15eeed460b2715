"""A batch is pinned to one model, and its lane is open only while its pool serves that model."""

import sqlalchemy as sa

from ...spec.card import ModelCard
from ..db.tables import NOT_COMPLETED, batches, lanes, pools


def pin(connection: sa.Connection, pool: str, binding: str, card: ModelCard) -> None:
    """Pin a pool's new batches to its model, and hold those that are pinned to another."""
    unpinned = batches.update().where(batches.c.pool == pool, batches.c.binding.is_(None))
    connection.execute(unpinned.values(binding=binding, model=card.name, revision=card.revision))
    set_lanes(connection, NOT_COMPLETED & (batches.c.pool == pool))


def set_lanes(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Open the lanes of those batches that may run, and close the others.

    Claims look at every open lane, so a completed batch's is closed too. Hold the pools' lock if
    a lane may open.
    """
    rebound = sa.exists().where(
        pools.c.name == batches.c.pool, pools.c.binding != batches.c.binding
    )
    may_run = sa.exists().where(
        batches.c.lane_id == lanes.c.id,
        batches.c.state == "active",
        batches.c.completed_at.is_(None),
        ~rebound,
    )
    theirs = lanes.c.id.in_(sa.select(batches.c.lane_id).where(which))
    connection.execute(lanes.update().where(theirs, lanes.c.open != may_run).values(open=may_run))
