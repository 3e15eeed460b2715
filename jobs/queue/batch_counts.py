"""Keeps a batch's rows, counters and lane in step with its jobs, inside the caller's transaction.

To avoid deadlocks, every writer locks jobs first, then rows, then the batch, and its lane last.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from ...spec.batch import RowEnd
from ...spec.fidelity import FIDELITY
from ...spec.job import Status, flag_of
from ..db.database import now, upsert_into
from ..db.tables import BatchRecord, batch_rows, batches, clips, jobs, scores
from ..fleet import pins
from ..webhooks import outbox
from .batch_summary import summarise


def record_end(
    connection: sa.Connection,
    job_ids: Collection[str],
    status: Status,
    error_code: str | None = None,
    output: Mapping[str, Any] | None = None,
    gpu_seconds: float = 0,
) -> None:
    """Record that these jobs of one lane have ended, on their rows and in their batch's counts."""
    outcome: str = status
    cause = error_code
    if output:
        cause = flag_of(output["checks"])
        if cause:
            outcome = "flagged"
        if (fidelity := output.get("fidelity", {}).get("score")) is not None:
            _record_fidelity(connection, job_ids, fidelity)
    update = batch_rows.update().where(batch_rows.c.job_id.in_(job_ids))
    update = update.values(outcome=outcome, cause=cause, ended_at=now())
    batch_ids = connection.scalars(update.returning(batch_rows.c.batch_id)).all()
    if batch_ids:
        count(connection, batch_ids[0], {outcome: len(batch_ids), "gpu_seconds": gpu_seconds})


def _record_fidelity(connection: sa.Connection, job_ids: Collection[str], score: float) -> None:
    """Store a job's fidelity as a score of its clip, where it outlives the job."""
    of_jobs = batch_rows.c.job_id.in_(job_ids)
    rows = sa.select(
        batch_rows.c.job_id.label("id"), *batch_rows.c["job_id", "identity", "batch_id"]
    )
    entry = upsert_into(connection, clips).from_select(
        ["id", "job_id", "identity", "batch_id"], rows.where(of_jobs)
    )
    connection.execute(entry.on_conflict_do_nothing())
    measured = sa.select(clips.c.id, clips.c.batch_id, sa.literal(FIDELITY), sa.literal(score))
    insert = upsert_into(connection, scores).from_select(
        ["clip_id", "batch_id", "name", "score"], measured.where(clips.c.job_id.in_(job_ids))
    )
    connection.execute(
        insert.on_conflict_do_update(index_elements=["clip_id", "name"], set_={"score": score})
    )


def remember_clips(connection: sa.Connection, job_ids: Collection[str]) -> None:
    """Copy into `clips` what these jobs asked for. Call it before they are deleted."""
    copied = "request", "request_negative", "upsampled_prompt", "upsampled_by"
    query = (
        sa.select(jobs.c.id, jobs.c.output, *jobs.c[copied])
        .add_columns(sa.func.coalesce(batch_rows.c.batch_id, clips.c.batch_id).label("batch_id"))
        .add_columns(sa.func.coalesce(batch_rows.c.identity, clips.c.identity).label("identity"))
        .outerjoin(batch_rows, batch_rows.c.job_id == jobs.c.id)
        .outerjoin(clips, clips.c.job_id == jobs.c.id)
        .where(jobs.c.id.in_(job_ids), jobs.c.priority == "bulk")
    )
    entries = []
    for job in connection.execute(query.order_by(jobs.c.id).with_for_update(of=jobs)):
        if job.identity is None:  # It is a single job with the priority `bulk`.
            continue
        entry = job._asdict()
        output = entry.pop("output")
        entry["job_id"] = job.id
        entry["sha256"] = output.get("sha256") if output else None
        entries.append(entry)
    if entries:
        insert = upsert_into(connection, clips)
        values = {name: insert.excluded[name] for name in (*copied, "sha256")}
        upsert = insert.on_conflict_do_update(index_elements=["job_id"], set_=values)
        connection.execute(upsert, entries)


def record_deletion(connection: sa.Connection, job_ids: Collection[str]) -> None:
    """Mark the rows of these jobs as deleted. The rows stay, so the batch still counts them."""
    of_jobs = batch_rows.c.job_id.in_(job_ids)
    query = sa.select(batch_rows.c.batch_id, batch_rows.c.outcome).where(of_jobs).with_for_update()
    before: defaultdict[int, list[RowEnd | None]] = defaultdict(list)
    for batch_id, outcome in connection.execute(query):
        before[batch_id].append(outcome)
    if before:
        deleted = {"outcome": "deleted", "cause": None, "ended_at": now()}
        connection.execute(batch_rows.update().where(of_jobs).values(deleted))
    for batch_id, outcomes in sorted(before.items()):
        count(connection, batch_id, difference(outcomes, ["deleted"] * len(outcomes)))


def difference(
    before: Collection[RowEnd | None], after: Collection[RowEnd | None]
) -> dict[str, float]:
    """Return what to add to a batch's counters when some rows go from `before` to `after`."""
    change = Counter(after)
    change.subtract(before)
    return {outcome: rows for outcome, rows in change.items() if outcome}


def count(
    connection: sa.Connection, batch_id: int, additions: Mapping[str, float], **columns: Any
) -> None:
    """Add to a batch's counters and set its other `columns`, then complete or reopen it as needed.

    A caller that gives the batch work must hold the pools' lock, because the lane may open.
    """
    this_batch = batches.c.id == batch_id

    def update(values: Mapping[str, Any]) -> BatchRecord:
        statement = batches.update().where(this_batch).values(dict(values)).returning(batches)
        return BatchRecord.of(connection.execute(statement).one())

    sums = {name: batches.c[name] + amount for name, amount in additions.items()}
    batch = update(sums | columns)
    was_complete = batch.completed_at is not None
    is_complete = batch.closed and not batch.unfinished
    if is_complete == was_complete:
        return
    if is_complete:
        batch = update({"completed_at": now()})
    else:
        batch = update({"completed_at": None, "expired": False, "resumed_at": now()})
    pins.set_lanes(connection, this_batch)
    if is_complete and batch.webhook_url:
        data = summarise(connection, batch).model_dump(mode="json")
        outbox.record_event(
            connection,
            type="batch.completed",
            tenant=batch.tenant,
            url=batch.webhook_url,
            data=data,
        )
