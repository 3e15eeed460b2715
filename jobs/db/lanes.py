"""Subqueries on a lane. They look at one end of it, which takes the same time at any length."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from ...spec.admission import Size
from .database import greatest, now
from .tables import has_status, jobs, lanes, tenants

OVER_BUDGET = sa.select(tenants.c.name).where(tenants.c.over_budget_until > now())
MAY_RUN = sa.and_(lanes.c.open, lanes.c.tenant.not_in(OVER_BUDGET))
"""The lane's jobs wait only for a replica, and not for their batch or their tenant's budget."""

# A small replica looks only this far for a job that fits it, since a lane may hold a million.
_LOOK_AHEAD = 1000

SET_ASIDE = 1 << 62
"""This is taken off a job's place until its prompt is upsampled, which makes the place negative.

Such jobs keep their order, in a range of the lane's index that no claim has to read through.
"""
_ZERO = sa.literal_column("0", sa.Integer)


def is_ready(table: sa.FromClause = jobs) -> sa.ColumnElement[bool]:
    return has_status("queued", table) & (table.c.place >= _ZERO)


def awaits_prompt(table: sa.FromClause = jobs) -> sa.ColumnElement[bool]:
    return has_status("queued", table) & (table.c.place < _ZERO)


def last_place(lane_id: sa.ColumnElement[int]) -> sa.ColumnElement[int]:
    """The highest place in a lane, counting the jobs that are set aside; 0 if it is empty."""
    ready, aside = (end_of_lane("place", lane_id, last=True, aside=each) for each in (False, True))
    offset = sa.literal_column(str(SET_ASIDE), sa.BigInteger)
    return greatest(sa.func.coalesce(ready, _ZERO), sa.func.coalesce(aside + offset, _ZERO))


def end_of_lane(
    column: str, lane_id: sa.ColumnElement[int], *, last: bool, aside: bool = False
) -> sa.ScalarSelect[int]:
    """A column of the first or last job that is ready, or else of those that are set aside."""
    other = jobs.alias()
    order = (other.c.place.desc(), other.c.id.desc()) if last else (other.c.place, other.c.id)
    query = sa.select(other.c[column]).where(
        other.c.lane_id == lane_id, awaits_prompt(other) if aside else is_ready(other)
    )
    return query.order_by(*order).limit(1).correlate(lanes).scalar_subquery()


def head_of(lane_id: Any, *, due: bool = True, limited: bool = False) -> sa.Select[Any]:
    """The id of a lane's oldest job.

    `due` passes over jobs that wait out a backoff or have expired. `limited` passes over those that
    need more than the parameters `max_tokens` and `max_pixels`.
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


def too_large_for(limits: Iterable[Size]) -> sa.Exists:
    """Whether a job near the head of the lane is above all of these limits."""
    job = jobs.alias()
    return sa.exists().where(
        job.c.lane_id == lanes.c.id,
        is_ready(job),
        job.c.place < end_of_lane("place", lanes.c.id, last=False) + _LOOK_AHEAD,
        *((job.c.need_tokens > most.tokens) | (job.c.need_pixels > most.pixels) for most in limits),
    )
