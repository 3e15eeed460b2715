"""Subqueries on a lane. Each reads one end of it, which takes the same time at any length."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from ...spec.admission import Size
from .database import greatest, now
from .tables import has_status, jobs, lanes, tenants

OVER_BUDGET = sa.select(tenants.c.name).where(tenants.c.over_budget_until > now())
"""The names of the tenants that have used up this month's budget."""
MAY_RUN = sa.and_(lanes.c.open, lanes.c.tenant.not_in(OVER_BUDGET))
"""Whether a lane's jobs wait only for a replica, and not for their batch or their budget."""

# A small replica searches only this far for a job that fits it, since a lane may hold a million.
_LOOK_AHEAD = 1000
_ZERO = sa.literal_column("0", sa.Integer)


def is_ready(table: sa.FromClause = jobs) -> sa.ColumnElement[bool]:
    """Return the condition that a job is queued and has its prompt, so a replica may claim it."""
    return has_status("queued", table) & (table.c.awaits_prompt == sa.false())


def awaits_prompt(table: sa.FromClause = jobs) -> sa.ColumnElement[bool]:
    """Return the condition that a job waits for a language model to upsample its prompt."""
    # The status follows from the flag. It is named so that the query can use `jobs_queued`.
    return has_status("queued", table) & (table.c.awaits_prompt == sa.true())


def last_place(lane_id: sa.ColumnElement[int]) -> sa.ColumnElement[int]:
    """Return the highest place of a lane's queued jobs, ready or not, or 0 if it has none."""
    ready = end_of_lane("place", lane_id, last=True)
    awaiting = end_of_lane("place", lane_id, last=True, awaiting_prompt=True)
    return greatest(sa.func.coalesce(ready, _ZERO), sa.func.coalesce(awaiting, _ZERO))


def end_of_lane(
    column: str, lane_id: sa.ColumnElement[int], *, last: bool, awaiting_prompt: bool = False
) -> sa.ScalarSelect[int]:
    """Return a column of a lane's first or last ready job.

    With `awaiting_prompt`, it is the first or last of the jobs that await their prompt instead.
    """
    job = jobs.alias()
    state = awaits_prompt(job) if awaiting_prompt else is_ready(job)
    order = (job.c.place.desc(), job.c.id.desc()) if last else (job.c.place, job.c.id)
    query = sa.select(job.c[column]).where(job.c.lane_id == lane_id, state)
    return query.order_by(*order).limit(1).correlate(lanes).scalar_subquery()


def head_of(lane_id: Any, *, due: bool = True, limited: bool = False) -> sa.Select[Any]:
    """Return a query for the id of a lane's oldest ready job.

    `due` skips jobs that wait out a backoff or have expired. `limited` skips those that need more
    than the parameters `max_tokens` and `max_pixels`.
    """
    head = jobs.alias()
    query = sa.select(head.c.id).where(head.c.lane_id == lane_id, is_ready(head))
    if due:
        query = query.where(
            head.c.not_before.is_(None) | (head.c.not_before <= now()),
            head.c.start_by.is_(None) | (head.c.start_by > now()),
        )
    if limited:
        query = query.where(
            head.c.place < end_of_lane("place", lane_id, last=False) + _LOOK_AHEAD,
            sa.func.coalesce(head.c.need_tokens, 0) <= sa.bindparam("max_tokens"),
            sa.func.coalesce(head.c.need_pixels, 0) <= sa.bindparam("max_pixels"),
        )
    return query.order_by(head.c.place, head.c.id).limit(1)


def limit_values(limit: Size | None) -> dict[str, int]:
    """Return the parameters of a query that uses `head_of` with `limited`."""
    if limit is None:
        return {}
    return {"max_tokens": limit.tokens, "max_pixels": limit.pixels}


def too_large_for(limits: Iterable[Size]) -> sa.Exists:
    """Return the condition that a job near the head of a lane is above all of these limits."""
    job = jobs.alias()
    above_limits = [
        (job.c.need_tokens > limit.tokens) | (job.c.need_pixels > limit.pixels) for limit in limits
    ]
    return sa.exists().where(
        job.c.lane_id == lanes.c.id,
        is_ready(job),
        job.c.place < end_of_lane("place", lanes.c.id, last=False) + _LOOK_AHEAD,
        *above_limits,
    )
