"""`GET /metrics`. The figures cover the whole cluster, so every API process gives the same."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import product
from typing import get_args

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ..jobs.db.database import Database
from ..jobs.fleet import pools, workers
from ..jobs.stats import depth, latencies, rollups
from ..jobs.stats.totals import Totals
from ..spec.admin import Ended, ReplicaState
from ..spec.job import DEFAULT_POOL, PRIORITIES
from .dependencies import Admin, Service

router = APIRouter(tags=["Admin"])

_ALL_TIME = datetime(2000, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)
_BUCKET_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 3600, 21600, 86400)
_ATTEMPT_OUTCOMES = ("succeeded", "failed", "cancelled", "handed_back")


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(admin: Admin, service: Service) -> Response:
    """Get the whole cluster's metrics, in Prometheus's text format."""
    return Response(generate_latest(_ClusterCollector(service.db)), media_type=CONTENT_TYPE_LATEST)


class _ClusterCollector(Collector):
    def __init__(self, db: Database) -> None:
        self._db = db
        # An empty pool must report 0, since an autoscaler cannot act on a missing series.
        self._pools = sorted({DEFAULT_POOL, *(pool.name for pool in pools.describe(db))})

    def collect(self) -> Iterator[Metric]:
        yield from self._queue()
        yield from self._fleet()
        totals = defaultdict[str, Totals](Totals, {pool: Totals() for pool in self._pools})
        for _, key, sums, packed in rollups.read(self._db, "month", *_ALL_TIME, only={}):
            totals[key.pool].add(sums, *packed)
        yield from _counters(totals)
        yield _stages(totals)

    def _queue(self) -> Iterator[Metric]:
        by_pool = defaultdict[str, list[depth.LaneDepth]](list, {pool: [] for pool in self._pools})
        for lane in depth.lane_depths(self._db):
            by_pool[lane.key.pool].append(lane)
        for state, text in (
            ("queued", "Jobs that are waiting for a replica"),
            ("paused", "Queued jobs that their batch or their tenant's budget holds back"),
            ("running", "Jobs that a replica is working on"),
        ):
            jobs = GaugeMetricFamily(f"reelq_jobs_{state}", text, labels=["pool", "priority"])
            for pool, lanes in by_pool.items():
                in_state = [lane for lane in lanes if lane.state == state]
                for priority in PRIORITIES:
                    count = sum(lane.jobs for lane in in_state if lane.priority == priority)
                    jobs.add_metric([pool, priority], count)
            yield jobs
        wait = GaugeMetricFamily(
            "reelq_oldest_wait_seconds",
            "Seconds for which the oldest queued job has waited",
            labels=["pool"],
        )
        backlog = GaugeMetricFamily(
            "reelq_backlog_seconds",
            "Estimated seconds that one replica would need for all queued jobs",
            labels=["pool"],
        )
        for pool, lanes in by_pool.items():
            waits = [lane.oldest_wait_seconds or 0 for lane in lanes]
            wait.add_metric([pool], max(waits, default=0))
            backlog.add_metric([pool], sum(lane.work_seconds for lane in lanes))
        yield from (wait, backlog)

    def _fleet(self) -> Iterator[Metric]:
        fleet = workers.describe(self._db)
        states = *get_args(ReplicaState), "draining", "drained"
        counts = defaultdict[tuple[str, str], int](int)
        counts.update(dict.fromkeys(product(self._pools, states), 0))
        for worker in fleet.data:
            for replica in worker.replicas:
                counts[worker.pools[0], worker.drain or replica.state] += 1
        gauge = GaugeMetricFamily(
            "reelq_replicas",
            "Live replicas, counted under their worker's first pool",
            labels=["pool", "state"],
        )
        for labels, count in counts.items():
            gauge.add_metric(labels, count)
        lost = GaugeMetricFamily(
            "reelq_workers_lost",
            "Workers that have died or fallen silent in the last day, under their first pool",
            labels=["pool"],
        )
        unserved = GaugeMetricFamily(
            "reelq_pool_unserved", "1 while jobs wait that no replica can take", labels=["pool"]
        )
        for pool in self._pools:
            lost.add_metric([pool], sum(1 for worker in fleet.lost if worker.pools[0] == pool))
            unserved.add_metric([pool], sum(1 for entry in fleet.unserved if entry.pool == pool))
        yield from (gauge, lost, unserved)


def _counters(totals: dict[str, Totals]) -> Iterator[Metric]:
    def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"reelq_{name}", text, labels=["pool", *labels])

    ended = counter(
        "jobs_ended",
        "Jobs that have ended. A flagged job succeeded with a blank or frozen clip",
        "outcome",
    )
    failed = counter(
        "failed_attempts", "Attempts that failed, including those that were retried", "code"
    )
    video = counter("video_seconds", "Seconds of video made, without blank and frozen clips")
    used = counter("gpu_used_seconds", "GPU seconds used by attempts that have ended", "outcome")
    held = counter("gpu_held_seconds", "GPU seconds for which the pool's workers ran, busy or idle")
    for pool, total in totals.items():
        # Summing in another order may give slightly less, which Prometheus would take for a reset.
        sums = defaultdict(float, {name: round(amount, 3) for name, amount in total.sums.items()})
        for outcome in Ended.model_fields:
            ended.add_metric([pool, outcome], sums[f"jobs.{outcome}"])
        for code, count in total.under("failed_attempts").items():
            failed.add_metric([pool, code], count)
        for outcome in _ATTEMPT_OUTCOMES:
            used.add_metric([pool, outcome], sums[f"gpu.{outcome}"])
        video.add_metric([pool], sums["video_seconds"])
        held.add_metric([pool], sums["up.gpu"])
    yield from (ended, failed, video, used, held)


def _stages(totals: dict[str, Totals]) -> Metric:
    family = HistogramMetricFamily(
        "reelq_stage_seconds",
        "Seconds that successful jobs spent in each stage",
        labels=["pool", "stage"],
    )
    for pool, total in totals.items():
        for stage, jobs in zip(latencies.STAGES, latencies.counts(total.latencies), strict=True):
            buckets = [
                (str(float(bound)), jobs[bound >= latencies.SECONDS].sum())
                for bound in _BUCKET_SECONDS
            ]
            seconds = float(jobs @ latencies.SECONDS)
            family.add_metric([pool, stage], [*buckets, ("+Inf", jobs.sum())], seconds)
    return family
