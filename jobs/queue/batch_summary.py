"""Builds the `Batch` that users see: counts, rate, failures by cause, and what holds it up."""

from functools import cache

import sqlalchemy as sa

from ...spec.batch import Batch, Cause
from ...spec.binding import describe_binding, satisfies
from ..db.database import Row, now
from ..db.lanes import OVER_BUDGET, end_of_lane
from ..db.tables import (
    WITH_JOBS,
    BatchRecord,
    batch_flags,
    batch_rows,
    clips,
    has_status,
    jobs,
    pools,
    replica_pools,
    scores,
)
from ..fleet.replicas import IN_POOLS, IS_READY
from ..stats.budgets import over_budget_warning

REASONS = {
    "blank": "The clip is one flat colour",
    "frozen": "Nothing moves in the clip",
    "cancelled": "The job was cancelled",
    "deleted": "The job was deleted, by its owner or by retention",
    "pruned": "The row was pruned from the batch",
}
_INCOMPLETE = (
    "Submission is still open, so the batch is incomplete; if `reelq submit` was cut short, run it "
    "again"
)
_RATE_OVER_ROWS = 100
_REJECTED = sa.select(sa.func.count()).where(
    clips.c.batch_id == sa.bindparam("batch"),
    clips.c.decision == "rejected",
    sa.exists().where(batch_rows.c.job_id == clips.c.job_id),
)
_UPSAMPLING_WARNING = sa.select(
    end_of_lane("upsampling_warning", sa.bindparam("lane"), last=False, awaiting_prompt=True)
)


def summarise(connection: sa.Connection, batch: BatchRecord) -> Batch:
    """Return the batch as the API shows it."""
    status, counts = _status_of(batch), _counts(connection, batch)
    incomplete = status != "cancelled" and _is_incomplete(connection, batch)
    warnings = [_INCOMPLETE] if incomplete else []
    rows_per_hour = eta_seconds = None
    if status == "running":
        warnings += _obstacles(connection, batch)
        if rate := _rows_per_second(connection, batch):
            rows_per_hour = round(rate * 3600, 2)
            eta_seconds = round(batch.unfinished / rate, 1)
    if counts["queued"]:
        warnings += _upsampling_warnings(connection, batch)
    derived = {
        "status": status,
        "rows": batch.total - batch.pruned,
        "rejected": connection.scalar(_REJECTED, {"batch": batch.id}),
        "scores": score_names(connection, batch),
        "counts": counts,
        "failures": _causes(connection, batch) if batch.failed or batch.flagged else [],
        "rows_per_hour": rows_per_hour,
        "eta_seconds": eta_seconds,
        "incomplete": incomplete,
        "warnings": warnings,
    }
    return Batch.model_validate(vars(batch) | derived)


def score_names(connection: sa.Connection, batch: BatchRecord) -> list[str]:
    """Return the names of the scores that the batch's clips have, in alphabetical order."""
    return list(connection.scalars(_score_names_query(), {"batch": batch.id}))


@cache
def _score_names_query() -> sa.Select[str]:
    """Step from one name to the next in the index, where DISTINCT would read every score."""
    first = sa.select(sa.func.min(scores.c.name).label("name"))
    first = first.where(scores.c.batch_id == sa.bindparam("batch"))
    names = first.cte("names", recursive=True)
    following = first.where(scores.c.name > names.c.name).correlate(names).scalar_subquery()
    names = names.union_all(sa.select(following).where(names.c.name.is_not(None)))
    return sa.select(names.c.name).where(names.c.name.is_not(None))


def _status_of(batch: BatchRecord) -> str:
    if batch.state == "cancelled":
        return "cancelled"
    if batch.completed_at:
        return "completed"
    return "paused" if batch.state == "paused" else "running"


def _counts(connection: sa.Connection, batch: BatchRecord) -> dict[str, int]:
    """Return how many of the batch's rows have each status."""
    counts = {"queued": 0, "running": 0} | batch.ended
    if batch.state == "cancelled":  # Upkeep may not have cancelled all of its jobs yet.
        counts["cancelled"] += batch.unfinished
        return counts
    running = sa.select(sa.func.count()).where(
        has_status("running"), jobs.c.lane_id == batch.lane_id
    )
    counts["running"] = min(connection.execute(running).scalar_one(), batch.unfinished)
    counts["queued"] = batch.unfinished - counts["running"]
    return counts


def _is_incomplete(connection: sa.Connection, batch: BatchRecord) -> bool:
    """Return whether the batch's last submission has not finished."""
    # A submission may be cut short after storing its flags, before any row reopens the batch.
    begun = sa.exists().where(
        batch_flags.c.batch_id == batch.id, batch_flags.c.earlier.is_not(None)
    )
    return not batch.closed or bool(connection.scalar(sa.select(begun)))


def _rows_per_second(connection: sa.Connection, batch: BatchRecord) -> float | None:
    """Return the batch's rate over its latest clips.

    It is measured up to now, so that it falls when the workers stop.
    """
    finished: list[Row] = []
    for outcome in ("succeeded", "flagged"):
        latest = (
            sa.select(batch_rows.c.ended_at, jobs.c.claimed_at, now().label("now"))
            .select_from(WITH_JOBS)
            .where(batch_rows.c.batch_id == batch.id, batch_rows.c.outcome == outcome)
            .where(batch_rows.c.ended_at > batch.resumed_at)
            .order_by(batch_rows.c.ended_at.desc())
        )
        finished += connection.execute(latest.limit(_RATE_OVER_ROWS)).all()
    recent = sorted(finished)[-_RATE_OVER_ROWS:]
    if not recent:
        return None
    seconds: float = (recent[-1].now - min(row.claimed_at for row in recent)).total_seconds()
    return len(recent) / seconds


def _causes(connection: sa.Connection, batch: BatchRecord) -> list[Cause]:
    """Return the causes of failed and flagged rows, the commonest first, each with an example."""
    groups = (
        sa.select(
            batch_rows.c.cause,
            sa.func.count().label("rows"),
            sa.func.min(batch_rows.c.job_id).label("example"),
        )
        .where(batch_rows.c.batch_id == batch.id, batch_rows.c.outcome.in_(("failed", "flagged")))
        .group_by(batch_rows.c.cause)
        .subquery()
    )
    query = (
        sa.select(groups.c.cause, groups.c.rows, batch_rows.c.row_id, jobs.c.error_message)
        .join_from(groups, WITH_JOBS, batch_rows.c.job_id == groups.c.example)
        .order_by(groups.c.rows.desc(), groups.c.cause)
    )
    return [
        Cause(code=code, rows=rows, example_id=example, message=message or REASONS.get(code, ""))
        for code, rows, example, message in connection.execute(query)
    ]


def _obstacles(connection: sa.Connection, batch: BatchRecord) -> list[str]:
    """Return a warning that says why the batch cannot go on, if there is a reason."""
    serves = connection.scalar(sa.select(pools.c.binding).filter_by(name=batch.pool))
    ready = sa.exists().select_from(IN_POOLS).where(replica_pools.c.pool == batch.pool, IS_READY)
    if serves and batch.binding and not satisfies(serves, batch.binding):
        return [
            f"The batch is pinned to {describe_binding(batch.binding, batch.model)}, and waits "
            f"while pool {batch.pool} serves {describe_binding(serves)}"
        ]
    if not batch.unfinished:
        return []
    if connection.scalar(OVER_BUDGET.filter_by(name=batch.tenant)):
        return [over_budget_warning(batch.tenant)]
    if not connection.scalar(sa.select(ready)):
        return [f"No worker is ready in pool {batch.pool}"]
    return []


def _upsampling_warnings(connection: sa.Connection, batch: BatchRecord) -> list[str]:
    warning = connection.scalar(_UPSAMPLING_WARNING, {"lane": batch.lane_id})
    return [str(warning)] if warning else []
