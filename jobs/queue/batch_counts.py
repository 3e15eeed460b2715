"""Keeping rows, counts and lanes in step with jobs and pools, inside the callers' transactions.

Every writer locks jobs first, then rows, and the batch last.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from ...spec.batch import Outcome
from ...spec.job import Status
from ..db.database import now
from ..db.tables import OUTCOMES, batch_rows, batches
from ..webhooks import outbox
from .batch_summary import summarise


def record_end(
    connection: sa.Connection, job_ids: Collection[str], status: Status, changes: Mapping[str, Any]
) -> None:
    """Note that jobs of one lane have ended, with `changes` made to their columns."""
    outcome: str = status
    cause = changes.get("error_code")
    if status == "succeeded":
        checks = changes["output"]["checks"]
        cause = next((flag for flag in ("blank", "frozen") if checks.get(flag)), None)
        outcome = "flagged" if cause else status
    update = batch_rows.update().where(batch_rows.c.job_id.in_(job_ids))
    update = update.values(outcome=outcome, cause=cause, ended_at=now())
    if ended := connection.scalars(update.returning(batch_rows.c.batch_id)).all():
        count(
            connection,
            ended[0],
            {outcome: len(ended), "gpu_seconds": changes.get("gpu_seconds", 0)},
        )


def record_deletion(connection: sa.Connection, job_ids: Collection[str]) -> None:
    """Note that jobs are gone. Their rows stay, so that the batch still accounts for them."""
    these = batch_rows.c.job_id.in_(job_ids)
    query = sa.select(batch_rows.c.batch_id, batch_rows.c.outcome).where(these).with_for_update()
    before: defaultdict[int, list[Outcome | None]] = defaultdict(list)
    for batch_id, outcome in connection.execute(query):
        before[batch_id].append(outcome)
    if before:
        gone = {"outcome": "deleted", "cause": None, "ended_at": now()}
        connection.execute(batch_rows.update().where(these).values(gone))
    for batch_id, outcomes in sorted(before.items()):
        count(connection, batch_id, {**taking_back(outcomes), "deleted": len(outcomes)})


def taking_back(outcomes: Collection[Outcome | None]) -> dict[str, float]:
    """What happens to the counts when rows lose these outcomes."""
    return {outcome: -rows for outcome, rows in Counter(outcomes).items() if outcome}


def count(
    connection: sa.Connection, batch_id: int, additions: Mapping[str, float], **columns: Any
) -> None:
    """Add to a batch's counts and set its other `columns`. Completes it if nothing is left."""
    this = batches.update().where(batches.c.id == batch_id)
    sums = {name: batches.c[name] + amount for name, amount in additions.items()}
    batch = connection.execute(this.values(sums | columns).returning(batches)).one()
    ended = sum(getattr(batch, outcome) for outcome in OUTCOMES)
    if batch.completed_at or not batch.closed or ended < batch.total:
        return
    batch = connection.execute(this.values(completed_at=now()).returning(batches)).one()
    if batch.webhook_url:
        data = summarise(connection, batch).model_dump(mode="json")
        outbox.record_event(
            connection,
            type="batch.completed",
            tenant=batch.tenant,
            url=batch.webhook_url,
            data=data,
        )
