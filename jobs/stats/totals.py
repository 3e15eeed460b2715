"""Adds up ledger entries.

A worker's uptime goes to its first pool and to no tenant. Each attempt adds its time to its job's
key, and records the same time as `taken` from that uptime. The rest of the uptime was idle. So the
parts add up to the bill even when a worker lends time to another pool.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from ...spec.admin import Step
from . import latencies
from .buckets import floor, periods

Entry = sa.Row[*tuple[Any, ...]]


class Key(NamedTuple):
    pool: str
    layout: str
    tenant: str = ""
    batch: str = ""


@dataclass
class Totals:
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Amounts by names such as `jobs.failed`, `gpu.succeeded` or `failed_attempts.worker_lost`."""
    latencies: list[bytes] = field(default_factory=list)

    def add(self, sums: Mapping[str, float], *latencies: bytes) -> None:
        for name, amount in sums.items():
            self.sums[name] += amount
        self.latencies += latencies

    def under(self, prefix: str) -> dict[str, float]:
        parts = ((name.partition("."), amount) for name, amount in self.sums.items())
        return {rest: amount for (first, _, rest), amount in parts if first == prefix}


def with_idle_time(sums: Mapping[str, float]) -> Mapping[str, float]:
    """Adds the idle time of one key. Uptime is recorded late, so it can seem to be negative."""
    gpu, node = (sums.get(f"up.{unit}", 0) - sums.get(f"taken.{unit}", 0) for unit in _UNITS)
    return {**sums, "gpu.idle": gpu, "node.idle": max(node, 0)} if gpu > 0 else sums


_UNITS = ("gpu", "node")


def add_up(entries: Iterable[Entry], step: Step) -> dict[tuple[datetime, Key], Totals]:
    """GPU time is spread evenly over the period that it spans. All else counts at its end."""
    totals = defaultdict[tuple[datetime, Key], Totals](Totals)
    for entry in entries:
        key = Key(entry.pool, entry.layout, entry.tenant, entry.batch)
        last = floor(entry.ended_at, step), key
        if entry.kind == "job":
            totals[last].add(*_of_job(entry))
            continue
        if entry.error_code:
            totals[last].add({f"failed_attempts.{entry.error_code}": 1})
        for start, share in _shares(entry, step):
            gpu = entry.gpu_seconds * share
            node = gpu / entry.node_gpus
            if entry.kind == "uptime":
                totals[start, key].add({"up.gpu": gpu, "up.node": node})
            else:
                totals[start, key].add({f"gpu.{entry.outcome}": gpu, "node.busy": node})
                giver = Key(entry.home, entry.layout)
                totals[start, giver].add({"taken.gpu": gpu, "taken.node": node})
    return totals


def _of_job(entry: Entry) -> tuple[dict[str, float], bytes]:
    sums = {f"jobs.{entry.outcome}": entry.jobs}
    if entry.video_seconds:
        sums["video_seconds"] = entry.video_seconds
    if entry.error_code:
        sums[f"failed_jobs.{entry.error_code}"] = entry.jobs
    total = (entry.ended_at - entry.began_at).total_seconds()
    return sums, latencies.of_job({**entry.timings, "total": total}) if entry.timings else b""


def _shares(entry: Entry, step: Step) -> Iterator[tuple[datetime, float]]:
    began, ended = min(entry.began_at, entry.ended_at), entry.ended_at
    for start, end in periods(began, ended, step):
        yield start, (min(end, ended) - max(start, began)) / (ended - began) if ended > began else 1
