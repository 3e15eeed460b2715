"""Subqueries on a lane. They look at one end of it, which takes the same time at any length."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from ...spec.admission import Size
from .database import now
from .tables import has_status, jobs, lanes, tenants

OVER_BUDGET = sa.select(tenants.c.name).where(tenants.c.over_budget_until > now())
MAY_RUN = sa.and_(lanes.c.open, lanes.c.tenant.not_in(OVER_BUDGET))
"""The lane's jobs wait only for a replica, and not for their batch or their tenant's budget."""

# A small replica looks only this far for a job that fits it, since a lane may hold a million.
_LOOK_AHEAD = 1000


def end_of_lane(column: str, lane_id: sa.ColumnElement[int], *, last: bool) -> sa.ScalarSelect[int]:
    other = jobs.alias()
    order = (other.c.place.desc(), other.c.id.desc()) if last else (other.c.place, other.c.id)
    query = sa.select(other.c[column]).where(
        other.c.lane_id == lane_id, has_status("queued", other)
    )
    return query.order_by(*order).limit(1).correlate(lanes).scalar_subquery()


def head_of(lane_id: Any, *, due: bool = True, limited: bool = False) -> sa.Select[Any]:
    """The id of a lane's oldest job.

    `due` passes over jobs that wait out a backoff. `limited` passes over those that need more than
    the parameters `max_tokens` and `max_pixels`.
    """
    head = jobs.alias()
    query = sa.select(head.c.id).where(head.c.lane_id == lane_id, has_status("queued", head))
    if due:
        query = query.where(head.c.not_before.is_(None) | (head.c.not_before <= now()))
    if limited:
        query = query.where(
            head.c.place < end_of_lane("place", lane_id, last=False) + _LOOK_AHEAD,
            sa.func.coalesce(head.c.need_tokens, 0) <= sa.bindparam("max_tokens"),
            sa.func.coalesce(head.c.need_pixels, 0) <= sa.bindparam("max_pixels"),
        )
    return query.order_by(head.c.place, head.c.id).limit(1)


def too_large_for(limits: Iterable[Size]) -> sa.Exists:
    """Whether a job near the head of the lane is above all of these limits."""
    job = jobs.alias()
    return sa.exists().where(
        job.c.lane_id == lanes.c.id,
        has_status("queued", job),
        job.c.place < end_of_lane("place", lanes.c.id, last=False) + _LOOK_AHEAD,
        *((job.c.need_tokens > most.tokens) | (job.c.need_pixels > most.pixels) for most in limits),
    )
