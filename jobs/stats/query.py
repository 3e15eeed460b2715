"""`GET /admin/stats`: a window's usage in total, by group and by step."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ...spec.admin import Depth, Dimension, Failures, Group, Point, Stats
from ..db.database import Database
from . import depth, latencies, rollups
from .buckets import Window
from .depth import Pile
from .sums import Key, Tally, with_idle_time


@dataclass(frozen=True)
class Question:
    window: Window
    only: Mapping[str, str] = field(default_factory=dict)
    """The values that dimensions must have."""
    group_by: Dimension | None = None
    most_groups: int = 100
    node_price: float | None = None


def stats(db: Database, question: Question) -> Stats:
    window, only, price = question.window, question.only, question.node_price
    by_key = defaultdict[Key, Tally](Tally)
    by_start: dict[datetime, Tally] = {start: Tally() for start in window.starts}
    for start, key, sums, packed in rollups.read(
        db, window.step, window.starts[0], window.until, only
    ):
        by_key[key].add(sums, *packed)
        by_start[start].add(sums if key.tenant else with_idle_time(sums), *packed)
    total = Tally()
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
    by_key: Mapping[Key, Tally], piles: list[Pile], dimension: Dimension
) -> list[tuple[_Name, Tally, list[Pile]]]:
    def name_of(key: Key) -> _Name:
        # Two tenants may each have a batch of one name.
        return getattr(key, dimension), key.tenant if dimension == "batch" and key.batch else None

    tallies, own = defaultdict[_Name, Tally](Tally), defaultdict[_Name, list[Pile]](list)
    for key, each in by_key.items():
        tallies[name_of(key)].add(with_idle_time(each.sums), *each.latencies)
    for pile in piles:
        own[name_of(pile.key)].append(pile)
    groups = [(name, tallies[name], own[name]) for name in {*tallies, *own}]
    return sorted(groups, key=lambda group: (-sum(group[1].under("gpu").values()), str(group[0])))


def _depth(piles: list[Pile]) -> Depth:
    queued, paused, running = (
        sum(pile.jobs for pile in piles if pile.state == state)
        for state in ("queued", "paused", "running")
    )
    oldest = max(filter(None, (pile.oldest_wait_seconds for pile in piles)), default=None)
    return Depth(queued=queued, paused=paused, running=running, oldest_wait_seconds=oldest)


def _usage(tally: Tally, node_price: float | None) -> dict[str, Any]:
    gpu = {use: round(seconds, 6) for use, seconds in tally.under("gpu").items()}
    hours, video = sum(tally.under("node").values()) / 3600, tally.sums["video_seconds"]
    cost = None if node_price is None else hours * node_price
    jobs, attempts = tally.under("failed_jobs"), tally.under("failed_attempts")
    failures = [
        Failures(code=code, jobs=int(jobs.get(code, 0)), attempts=int(attempts.get(code, 0)))
        for code in sorted(jobs | attempts)
    ]
    return {
        "jobs": tally.under("jobs"),
        "latency": latencies.percentiles(tally.latencies),
        "failures": sorted(failures, key=lambda each: -each.attempts),
        "video_seconds": round(video, 6),
        "gpu_seconds": gpu | {"total": round(sum(gpu.values()), 6)},
        "node_hours": hours,
        "video_seconds_per_node_hour": video / hours if hours else None,
        "cost": cost,
        "cost_per_video_second": cost / video if cost is not None and video else None,
    }
