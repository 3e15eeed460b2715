"""Creates, closes, pauses and cancels a batch, in a time that does not grow with its rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from ...spec.batch import Flags, NewBatch
from ...spec.binding import binding_of, describe_binding, satisfies
from ...spec.card import ModelCard
from ...spec.request import RELEASE
from ..db.database import Database, now
from ..db.tables import (
    NOT_COMPLETED,
    BatchRecord,
    BatchState,
    batch_flags,
    batch_holds,
    batches,
    has_status,
    jobs,
    pools,
)
from ..errors import Conflict, NotFound
from ..fleet import pins
from ..queue import batch_counts, transitions
from ..queue.scheduling import open_lane

JOBS_A_SWEEP = 1000
"""The most queued jobs that one transaction cancels."""
_CANCELLED = "Its batch was cancelled"
_INDEX_ORDER = jobs.c["awaits_prompt", "place", "id"]


def create(db: Database, tenant: str, new: NewBatch, pool: str) -> bool:
    """Create the batch and pin it to its pool's model. Returns False if it exists already."""
    lane_id = open_lane(db, pool, "bulk", tenant, new.name)
    insert = db.insert(batches).values(
        tenant=tenant,
        name=new.name,
        pool=pool,
        lane_id=lane_id,
        state="active",
        webhook_url=new.webhook_url,
        release=RELEASE,
        created_at=now(),
        resumed_at=now(),
    )
    with db.transaction() as connection:
        db.lock(connection, "pools")
        if not connection.execute(insert.on_conflict_do_nothing().returning(batches.c.id)).first():
            return False
        if card := _card_of(connection, pool):
            pins.pin(connection, pool, binding_of(card), card)
    return True


def pinned_card(db: Database, batch: BatchRecord) -> ModelCard | None:
    """Return the card of the batch's model, if known. Raises `Conflict` if its pool has another."""
    with db.connect() as connection:
        card = _card_of(connection, batch.pool)
    if card and batch.binding and not satisfies(binding_of(card), batch.binding):
        raise Conflict(
            f"Batch {batch.name} is pinned to {describe_binding(batch.binding, batch.model)}, and "
            f"pool {batch.pool} now serves {describe_binding(binding_of(card), card.name)}; "
            "bring the first back, or use another name"
        )
    return card


@contextmanager
def changing(db: Database, batch_id: int) -> Iterator[tuple[sa.Connection, BatchRecord]]:
    """Yield a transaction that excludes other changes to this batch, and the batch's record.

    It uses an advisory lock and not a row lock, so that workers can go on counting ended jobs.
    """
    with db.transaction() as connection:
        db.lock(connection, f"batch {batch_id}")
        if not db.is_sqlite:
            # Postgres would keep a plan made for a small table while we grow that a thousandfold.
            connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
        batch = connection.execute(sa.select(batches).filter_by(id=batch_id)).first()
        if batch is None:
            raise NotFound("The batch has just been deleted")
        yield connection, BatchRecord.of(batch)


def set_webhook(db: Database, batch_id: int, url: str) -> None:
    with db.connect() as connection:
        connection.execute(batches.update().filter_by(id=batch_id).values(webhook_url=url))


def begin_submission(db: Database, batch_id: int, flags: Flags) -> None:
    """Store a submission's flags. Until the batch is closed, it also keeps those from before."""
    stored = flags.model_dump_json()
    insert = db.insert(batch_flags).values(batch_id=batch_id, flags=stored, earlier="null")
    earlier = sa.func.coalesce(batch_flags.c.earlier, batch_flags.c.flags)
    values = {"flags": stored, "earlier": earlier}
    with db.connect() as connection:
        connection.execute(insert.on_conflict_do_update(index_elements=["batch_id"], set_=values))


def hold(db: Database, batch_id: int, holder: str, seconds: float) -> None:
    """Keep retention from the batch's jobs for this long from now. 0 ends this holder's hold."""
    obsolete = (batch_holds.c.holder == holder) | (batch_holds.c.held_until < now())
    with changing(db, batch_id) as (connection, _):
        connection.execute(batch_holds.delete().where(batch_holds.c.batch_id == batch_id, obsolete))
        if seconds:
            values = {"batch_id": batch_id, "holder": holder, "held_until": now(seconds)}
            connection.execute(batch_holds.insert().values(values))


def close(db: Database, batch_id: int) -> None:
    """End a submission. The batch can then complete."""
    with changing(db, batch_id) as (connection, _):
        connection.execute(batch_flags.update().filter_by(batch_id=batch_id).values(earlier=None))
        batch_counts.count(connection, batch_id, {}, closed=True)


def set_paused(db: Database, batch_id: int, paused: bool) -> None:
    """Pause or resume a batch. A pause lets the running jobs finish."""
    with changing(db, batch_id) as (connection, batch):
        refuse_cancelled(batch)
        set_state(db, connection, batch, "paused" if paused else "active")


def cancel(db: Database, batch_id: int) -> None:
    """Close the lane and cancel the jobs. Upkeep cancels the rest of a long queue later."""
    with changing(db, batch_id) as (connection, batch):
        if batch.completed_at and batch.state != "cancelled":
            raise Conflict(f"Batch {batch.name} has completed, so there is nothing to cancel")
        set_state(db, connection, batch, "cancelled")
        batch_counts.count(connection, batch_id, {}, closed=True)
    _sweep(db, batch_id)


def sweep_cancelled(db: Database) -> int:
    """Cancel some more of the jobs of cancelled batches, and return how many."""
    query = sa.select(batches.c.id).where(NOT_COMPLETED, batches.c.state == "cancelled")
    with db.connect() as connection:
        ids: Sequence[int] = connection.scalars(query).all()
    cancelled = 0
    for batch_id in ids:
        with suppress(NotFound):
            cancelled += _sweep(db, batch_id)
    return cancelled


def set_state(
    db: Database, connection: sa.Connection, batch: BatchRecord, state: BatchState
) -> None:
    """Change a batch's state, and open or close its lane. Call it inside `changing`."""
    if state != batch.state:
        db.lock(connection, "pools")
        this_batch = batches.c.id == batch.id
        connection.execute(batches.update().where(this_batch).values(state=state, resumed_at=now()))
        pins.set_lanes(connection, this_batch)


def refuse_cancelled(batch: BatchRecord) -> None:
    if batch.state == "cancelled":
        raise Conflict(
            f"Batch {batch.name} was cancelled; `reelq batch retry {batch.name}` takes it up "
            "again, or use another name"
        )


def _sweep(db: Database, batch_id: int) -> int:
    """Cancel a cancelled batch's running jobs and some queued ones, and return how many."""
    with changing(db, batch_id) as (connection, batch):
        if batch.state != "cancelled":
            return 0
        of_batch = sa.select(jobs.c.id).where(jobs.c.lane_id == batch.lane_id)
        running: Sequence[str] = connection.scalars(of_batch.where(has_status("running"))).all()
        oldest = of_batch.where(has_status("queued")).order_by(*_INDEX_ORDER)
        queued: Sequence[str] = connection.scalars(oldest.limit(JOBS_A_SWEEP)).all()
        cancelled = transitions.cancel_queued(connection, jobs.c.id.in_(queued), _CANCELLED)
        batch_counts.record_end(connection, cancelled, "cancelled")
    count = len(cancelled)
    for job_id in running:
        if transitions.cancel(db, job_id, _CANCELLED):
            count += 1
    return count


def _card_of(connection: sa.Connection, pool: str) -> ModelCard | None:
    card = connection.scalar(sa.select(pools.c.card).where(pools.c.name == pool))
    return ModelCard.model_validate_json(card) if card else None
