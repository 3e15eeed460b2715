"""The time buckets of the rollups: minutes, hours, days and months, in UTC.

The API calls a bucket's length its `step`, which has nothing to do with denoising steps.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from ...spec.admin import Step
from ...spec.errors import InvalidRequest

LENGTHS: dict[Step, timedelta] = {
    "minute": timedelta(minutes=1),
    "hour": timedelta(hours=1),
    "day": timedelta(days=1),
    "month": timedelta(days=31),
}
KEPT: dict[Step, timedelta] = {"minute": timedelta(days=3), "hour": timedelta(days=100)}
"""How long fine buckets are kept. Days and months are kept for ever."""

_MOST_STEPS = 62
_LONGEST_WINDOW = timedelta(days=3660)


def floor(moment: datetime, step: Step) -> datetime:
    moment = moment.replace(second=0, microsecond=0)
    if step in ("minute", "hour"):
        return moment if step == "minute" else moment.replace(minute=0)
    return moment.replace(day=moment.day if step == "day" else 1, hour=0, minute=0)


def periods(since: datetime, until: datetime, step: Step) -> Iterator[tuple[datetime, datetime]]:
    """The start and end of each bucket that the period touches. There is always at least one."""
    end = floor(since, step)
    while True:
        start, end = end, floor(end + LENGTHS[step], step)
        yield start, end
        if end >= until:
            return


@dataclass(frozen=True)
class Window:
    step: Step
    starts: list[datetime]
    until: datetime

    @classmethod
    def covering(cls, since: datetime, until: datetime, now: datetime) -> "Window":
        """The window in the finest buckets that are still kept and give few enough points."""
        if not now - _LONGEST_WINDOW <= since < min(until, now):
            raise InvalidRequest(
                "The window must begin in the past, at most ten years ago, and before its end"
            )
        since, until = since.astimezone(UTC), min(until, now).astimezone(UTC)
        fine_enough = (
            step
            for step, length in LENGTHS.items()
            if until - since <= _MOST_STEPS * length and now - since <= KEPT.get(step, now - since)
        )
        step: Step = next(fine_enough, "month")
        steps = list(periods(since, until, step))
        return cls(step, [start for start, _ in steps], steps[-1][1])
