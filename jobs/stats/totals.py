"""Adds up ledger entries.

A worker's uptime goes to its first pool and to no tenant. Each attempt adds its time to its job's
key, and records the same time as `taken` from that uptime. The rest of the uptime was idle. So the
parts add up to the bill even when a worker lends time to another pool.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, Self

from ...spec.admin import Step
from ..db.database import Row
from . import latencies
from .buckets import floor, periods


class UsageKey(NamedTuple):
    """What usage is summed by. Uptime has no tenant, and a single job no batch."""

    pool: str
    layout: str
    tenant: str = ""
    batch: str = ""

    @classmethod
    def of(cls, row: Row) -> Self:
        return cls(row.pool, row.layout, row.tenant, row.batch)

    def matches(self, filters: Mapping[str, str]) -> bool:
        return all(getattr(self, name) == value for name, value in filters.items())


@dataclass
class Totals:
    """Sums of usage, and packed histograms of latencies."""

    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Amounts by names such as `jobs.failed`, `gpu.succeeded` or `failed_attempts.worker_lost`."""
    latencies: list[bytes] = field(default_factory=list)

    def add(self, sums: Mapping[str, float], *latencies: bytes) -> None:
        for name, amount in sums.items():
            self.sums[name] += amount
        self.latencies += latencies

    def under(self, prefix: str) -> dict[str, float]:
        """Return the sums whose names start with `prefix` and a dot, by the rest of each name."""
        found = {}
        for name, amount in self.sums.items():
            group, _, rest = name.partition(".")
            if group == prefix:
                found[rest] = amount
        return found


def with_idle_time(sums: Mapping[str, float]) -> Mapping[str, float]:
    """Return one key's sums with its idle time, which is the uptime that no attempt took."""
    gpu = sums.get("up.gpu", 0) - sums.get("taken.gpu", 0)
    node = sums.get("up.node", 0) - sums.get("taken.node", 0)
    if gpu <= 0:  # Uptime is recorded late, so an attempt can seem to have taken more.
        return sums
    return {**sums, "gpu.idle": gpu, "node.idle": max(node, 0)}


def add_up(entries: Iterable[Row], step: Step) -> dict[tuple[datetime, UsageKey], Totals]:
    """Sum ledger entries by bucket and key.

    GPU time is spread evenly over the period that it spans. All else counts at its end.
    """
    totals = defaultdict[tuple[datetime, UsageKey], Totals](Totals)
    for entry in entries:
        key = UsageKey.of(entry)
        at_end = floor(entry.ended_at, step), key
        if entry.kind == "job":
            totals[at_end].add(*_of_job(entry))
            continue
        if entry.error_code:
            totals[at_end].add({f"failed_attempts.{entry.error_code}": 1})
        for start, share in _shares(entry, step):
            gpu = entry.gpu_seconds * share
            node = gpu / entry.node_gpus
            if entry.kind == "uptime":
                totals[start, key].add({"up.gpu": gpu, "up.node": node})
            else:
                totals[start, key].add({f"gpu.{entry.outcome}": gpu, "node.busy": node})
                home = UsageKey(entry.home, entry.home_layout or entry.layout)
                totals[start, home].add({"taken.gpu": gpu, "taken.node": node})
    return totals


def _of_job(entry: Row) -> tuple[dict[str, float], bytes]:
    """Return the sums and the packed latencies of an entry for ended jobs."""
    sums = {f"jobs.{entry.outcome}": entry.jobs}
    if entry.video_seconds:
        sums["video_seconds"] = entry.video_seconds
    if entry.error_code:
        sums[f"failed_jobs.{entry.error_code}"] = entry.jobs
    if not entry.timings:
        return sums, b""
    total = (entry.ended_at - entry.began_at).total_seconds()
    return sums, latencies.of_job({**entry.timings, "total": total})


def _shares(entry: Row, step: Step) -> Iterator[tuple[datetime, float]]:
    """Yield the start of each bucket that an entry spans, and the share of its time in that."""
    began, ended = min(entry.began_at, entry.ended_at), entry.ended_at
    for start, end in periods(began, ended, step):
        if ended > began:
            overlap = min(end, ended) - max(start, began)
            yield start, overlap / (ended - began)
        else:
            yield start, 1
