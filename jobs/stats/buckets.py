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
    """Return the start of the bucket that holds this moment."""
    start = moment.replace(second=0, microsecond=0)
    if step == "minute":
        return start
    if step == "hour":
        return start.replace(minute=0)
    if step == "day":
        return start.replace(hour=0, minute=0)
    return start.replace(day=1, hour=0, minute=0)


def periods(since: datetime, until: datetime, step: Step) -> Iterator[tuple[datetime, datetime]]:
    """Yield the start and end of each bucket that the period touches. There is at least one."""
    start = floor(since, step)
    while True:
        end = floor(start + LENGTHS[step], step)
        yield start, end
        if end >= until:
            return
        start = end


@dataclass(frozen=True)
class Timeline:
    """A run of whole buckets of one length."""

    step: Step
    starts: list[datetime]
    until: datetime

    @classmethod
    def covering(cls, since: datetime, until: datetime, now: datetime) -> "Timeline":
        """Return the window in the finest buckets that are still kept and are few enough."""
        if not now - _LONGEST_WINDOW <= since < min(until, now):
            raise InvalidRequest(
                "The window must begin in the past, at most ten years ago, and before its end"
            )
        since, until = since.astimezone(UTC), min(until, now).astimezone(UTC)
        step = _finest_step(span=until - since, age=now - since)
        buckets = list(periods(since, until, step))
        _, last_end = buckets[-1]
        return cls(step, [start for start, _ in buckets], last_end)


def _finest_step(span: timedelta, age: timedelta) -> Step:
    for step, length in LENGTHS.items():
        is_kept = step not in KEPT or age <= KEPT[step]
        if is_kept and span <= _MOST_STEPS * length:
            return step
    return "month"
