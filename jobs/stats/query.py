"""Answers `GET /admin/stats`: a window's usage in total, by group and by time bucket."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from ...spec.admin import Depth, Dimension, Failures, Group, Point, Stats
from ..db.database import Database
from . import depth, latencies, rollups
from .buckets import Timeline
from .depth import LaneDepth
from .totals import Totals, UsageKey, with_idle_time


@dataclass(frozen=True)
class StatsRequest:
    """What a caller asks of `stats`."""

    window: Timeline
    only: Mapping[str, str] = field(default_factory=dict)
    """Filters, such as `{"pool": "default"}`."""
    group_by: Dimension | None = None
    most_groups: int = 100
    node_price: float | None = None


class _GroupName(NamedTuple):
    name: str
    tenant: str | None
    """Set for a batch, since two tenants may each have one of the same name."""


@dataclass
class _GroupUsage:
    totals: Totals = field(default_factory=Totals)
    depths: list[LaneDepth] = field(default_factory=list)


def stats(db: Database, question: StatsRequest) -> Stats:
    """Return the usage in a window, and the present depth of the queue."""
    window, only, price = question.window, question.only, question.node_price
    by_key = defaultdict[UsageKey, Totals](Totals)
    by_start: dict[datetime, Totals] = {start: Totals() for start in window.starts}
    for part in rollups.read(db, window.step, window.starts[0], window.until, only):
        by_key[part.key].add(part.sums, *part.latencies)
        # Uptime belongs to no tenant, so only a key without one has idle time.
        sums = part.sums if part.key.tenant else with_idle_time(part.sums)
        by_start[part.start].add(sums, *part.latencies)
    overall = Totals()
    for totals in by_key.values():
        overall.add(with_idle_time(totals.sums), *totals.latencies)
    depths = [lane for lane in depth.lane_depths(db) if lane.key.matches(only)]
    groups = _grouped(by_key, depths, question.group_by) if question.group_by else []
    shown_groups = [
        Group(
            name=name or None,
            tenant=tenant,
            depth=_depth(usage.depths),
            **_usage(usage.totals, price),
        )
        for (name, tenant), usage in groups[: question.most_groups]
    ]
    return Stats(
        since=window.starts[0],
        until=window.until,
        step=window.step,
        node_price=price,
        depth=_depth(depths),
        **_usage(overall, price),
        groups=shown_groups,
        groups_left_out=len(groups) - len(shown_groups),
        series=[Point(start=start, **_usage(totals, price)) for start, totals in by_start.items()],
    )


def _grouped(
    by_key: Mapping[UsageKey, Totals], depths: list[LaneDepth], dimension: Dimension
) -> list[tuple[_GroupName, _GroupUsage]]:
    """Add up usage and depth by one dimension. The group with the most GPU time comes first."""

    def name_of(key: UsageKey) -> _GroupName:
        is_batch = dimension == "batch" and key.batch
        return _GroupName(getattr(key, dimension), key.tenant if is_batch else None)

    groups = defaultdict[_GroupName, _GroupUsage](_GroupUsage)
    for key, totals in by_key.items():
        groups[name_of(key)].totals.add(with_idle_time(totals.sums), *totals.latencies)
    for lane in depths:
        groups[name_of(lane.key)].depths.append(lane)

    def order(name: _GroupName) -> tuple[float, str]:
        return -sum(groups[name].totals.under("gpu").values()), str(name)

    return [(name, groups[name]) for name in sorted(groups, key=order)]


def _depth(depths: list[LaneDepth]) -> Depth:
    def count(state: str) -> int:
        return sum(lane.jobs for lane in depths if lane.state == state)

    waits = [lane.oldest_wait_seconds for lane in depths if lane.oldest_wait_seconds]
    return Depth(
        queued=count("queued"),
        paused=count("paused"),
        running=count("running"),
        oldest_wait_seconds=max(waits, default=None),
    )


def _usage(totals: Totals, node_price: float | None) -> dict[str, Any]:
    """Return the fields of usage that `Stats`, `Group` and `Point` share."""
    gpu = {use: round(seconds, 6) for use, seconds in totals.under("gpu").items()}
    hours = sum(totals.under("node").values()) / 3600
    video = totals.sums["video_seconds"]
    cost = None if node_price is None else hours * node_price
    jobs, attempts = totals.under("failed_jobs"), totals.under("failed_attempts")
    failures = [
        Failures(code=code, jobs=int(jobs.get(code, 0)), attempts=int(attempts.get(code, 0)))
        for code in sorted(jobs | attempts)
    ]
    return {
        "jobs": totals.under("jobs"),
        "latency": latencies.percentiles(totals.latencies),
        "failures": sorted(failures, key=lambda failure: -failure.attempts),
        "video_seconds": round(video, 6),
        "gpu_seconds": gpu | {"total": round(sum(gpu.values()), 6)},
        "node_hours": hours,
        "video_seconds_per_node_hour": video / hours if hours else None,
        "cost": cost,
        "cost_per_video_second": cost / video if cost is not None and video else None,
    }
