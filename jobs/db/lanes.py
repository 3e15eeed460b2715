"""Subqueries that look at one end of a lane, which takes the same time at any length."""

from typing import Any

import sqlalchemy as sa

from .database import now
from .tables import has_status, jobs, lanes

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
