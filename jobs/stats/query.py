"""Answers `GET /admin/stats`: a window's usage in total, by group and by time bucket."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ...spec.admin import Depth, Dimension, Failures, Group, Point, Stats
from ..db.database import Database
from . import depth, latencies, rollups
from .buckets import Window
from .depth import LaneDepth
from .totals import Key, Totals, with_idle_time


@dataclass(frozen=True)
class StatsRequest:
    window: Window
    only: Mapping[str, str] = field(default_factory=dict)
    """Filters, such as `{"pool": "default"}`."""
    group_by: Dimension | None = None
    most_groups: int = 100
    node_price: float | None = None


def stats(db: Database, question: StatsRequest) -> Stats:
    window, only, price = question.window, question.only, question.node_price
    by_key = defaultdict[Key, Totals](Totals)
    by_start: dict[datetime, Totals] = {start: Totals() for start in window.starts}
    for start, key, sums, packed in rollups.read(
        db, window.step, window.starts[0], window.until, only
    ):
        by_key[key].add(sums, *packed)
        by_start[start].add(sums if key.tenant else with_idle_time(sums), *packed)
    total = Totals()
    for each in by_key.values():
        total.add(with_idle_time(each.sums), *each.latencies)
    piles = [pile for pile in depth.piles(db) if only.items() <= pile.key._asdict().items()]
    groups = _grouped(by_key, piles, question.group_by) if question.group_by else []
    return Stats(
        since=window.starts[0],
        until=window.until,
        step=window.step,
        node_price=price,
        depth=_depth(piles),
        **_usage(total, price),
        groups=[
            Group(name=name or None, tenant=tenant, depth=_depth(own), **_usage(each, price))
            for (name, tenant), each, own in groups[: question.most_groups]
        ],
        groups_left_out=len(groups[question.most_groups :]),
        series=[Point(start=start, **_usage(each, price)) for start, each in by_start.items()],
    )


_Name = tuple[str, str | None]


def _grouped(
    by_key: Mapping[Key, Totals], piles: list[LaneDepth], dimension: Dimension
) -> list[tuple[_Name, Totals, list[LaneDepth]]]:
    def name_of(key: Key) -> _Name:
        # Two tenants may each have a batch of one name.
        return getattr(key, dimension), key.tenant if dimension == "batch" and key.batch else None

    by_name, own = defaultdict[_Name, Totals](Totals), defaultdict[_Name, list[LaneDepth]](list)
    for key, each in by_key.items():
        by_name[name_of(key)].add(with_idle_time(each.sums), *each.latencies)
    for pile in piles:
        own[name_of(pile.key)].append(pile)
    groups = [(name, by_name[name], own[name]) for name in {*by_name, *own}]
    return sorted(groups, key=lambda group: (-sum(group[1].under("gpu").values()), str(group[0])))


def _depth(piles: list[LaneDepth]) -> Depth:
    queued, paused, running = (
        sum(pile.jobs for pile in piles if pile.state == state)
        for state in ("queued", "paused", "running")
    )
    oldest = max(filter(None, (pile.oldest_wait_seconds for pile in piles)), default=None)
    return Depth(queued=queued, paused=paused, running=running, oldest_wait_seconds=oldest)


def _usage(totals: Totals, node_price: float | None) -> dict[str, Any]:
    gpu = {use: round(seconds, 6) for use, seconds in totals.under("gpu").items()}
    hours, video = sum(totals.under("node").values()) / 3600, totals.sums["video_seconds"]
    cost = None if node_price is None else hours * node_price
    jobs, attempts = totals.under("failed_jobs"), totals.under("failed_attempts")
    failures = [
        Failures(code=code, jobs=int(jobs.get(code, 0)), attempts=int(attempts.get(code, 0)))
        for code in sorted(jobs | attempts)
    ]
    return {
        "jobs": totals.under("jobs"),
        "latency": latencies.percentiles(totals.latencies),
        "failures": sorted(failures, key=lambda each: -each.attempts),
        "video_seconds": round(video, 6),
        "gpu_seconds": gpu | {"total": round(sum(gpu.values()), 6)},
        "node_hours": hours,
        "video_seconds_per_node_hour": video / hours if hours else None,
        "cost": cost,
        "cost_per_video_second": cost / video if cost is not None and video else None,
    }
