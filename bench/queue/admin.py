"""Times the admin routes over HTTP, with a long queue and a long history."""

import random
import time
from collections import defaultdict
from datetime import datetime, timedelta
from statistics import median

import httpx

from ...jobs.fleet import pools
from ...jobs.fleet.replicas import ReplicaInfo
from ...jobs.queue import scheduling
from ...jobs.settings import Settings
from ...jobs.stats import latencies, rollups
from ...jobs.stats.buckets import KEPT, LENGTHS, floor
from ...jobs.stats.totals import Totals, UsageKey
from ...spec.binding import binding_of
from ...spec.job import Tenant
from ...spec.presets import RANDOM_MODELS
from ...spec.request import JobRequest
from .depth import FILL
from .figures import Figure
from .sandbox import Sandbox, sandbox

_POOLS, _LAYOUTS = ("default", "preview"), ("single", "tp2")
_TENANTS = [f"tenant-{number}" for number in range(20)]
_HISTORY = timedelta(days=30)
_QUERIES = (
    "/admin/stats?window=1h&group_by=pool",
    "/admin/stats?window=24h&group_by=layout",
    "/admin/stats?window=62h&group_by=tenant",
    "/admin/stats?window=30d&group_by=batch",
    "/admin/stats?window=365d&tenant=tenant-0",
    "/admin/workers",
    "/metrics",
    "/jobs?limit=25",
    "/jobs?limit=25&pool=preview",
    "/jobs?limit=25&priority=interactive",
)


def measure(settings: Settings, jobs: int, rounds: int) -> list[Figure]:
    with sandbox(settings) as box:
        replicas = _join(box)
        _fill_queue(box, jobs)
        _fill_history(box, jobs)
        for replica in replicas:
            scheduling.claim(box.db, replica, {"layout": replica.layout}, bulk_share=0.1)
        with httpx.Client(base_url=box.serve("reelq", "api"), trust_env=False, timeout=60) as http:
            return [_time(http, query, rounds, jobs) for query in _QUERIES]


def _time(http: httpx.Client, query: str, rounds: int, jobs: int) -> Figure:
    laps = []
    for _ in range(2 * rounds):
        started = time.perf_counter()
        http.get(query).raise_for_status()
        laps.append(1000 * (time.perf_counter() - started))
    detail = f"slowest of {len(laps)}; median {median(laps):.0f} ms, with {jobs:,} jobs"
    return Figure(f"GET {query}", max(laps), "ms", detail, at_most=300)


def _join(box: Sandbox) -> list[ReplicaInfo]:
    """Register eight workers with eight replicas each."""
    card = RANDOM_MODELS["random:nano"]
    replicas = [
        ReplicaInfo(f"w{n // 8}.{n % 8}", f"w{n // 8}", _POOLS, binding_of(card), "single", 1, 3600)
        for n in range(64)
    ]
    pools.join(box.db, card, replicas)
    return replicas


def _fill_queue(box: Sandbox, jobs: int) -> None:
    """Fill the queue with single jobs, which is the slow case, since only batches keep counts.

    The jobs that the `pool` and `priority` filters match are the oldest, so they are found last.
    """
    box.service.submit(JobRequest(prompt="A robot", pool="preview"), Tenant(_TENANTS[0]))
    box.service.submit(JobRequest(prompt="A robot", priority="interactive"), Tenant(_TENANTS[0]))
    with box.db.connect() as connection:
        for tenant in _TENANTS:
            first = box.service.submit(JobRequest(prompt="A robot"), Tenant(tenant))
            connection.execute(FILL, {"id": first.id, "copies": jobs // len(_TENANTS) - 1})
        connection.exec_driver_sql("ANALYZE jobs")  # Autovacuum does this within a minute.


def _fill_history(box: Sandbox, jobs: int) -> None:
    """Write the usage statistics of `jobs` ended jobs, spread over tenants, pools and layouts."""
    rng, now = random.Random(1), box.db.time()
    samples = [latencies.of_job(_timings(rng)) for _ in range(5000)]
    keys = [
        UsageKey(pool, layout, tenant)
        for pool in _POOLS
        for layout in _LAYOUTS
        for tenant in _TENANTS
    ]
    sums = {"jobs.succeeded": 1, "video_seconds": 7.875, "gpu.succeeded": 60, "node.busy": 7.5}
    minutes = _HISTORY // LENGTHS["minute"]
    tallies = {step: defaultdict[tuple[datetime, UsageKey], Totals](Totals) for step in LENGTHS}
    for number in range(minutes):
        age = number * LENGTHS["minute"]
        kept = [step for step in LENGTHS if age <= KEPT.get(step, age)]
        starts = [(tallies[step], floor(now - age, step)) for step in kept]
        for key in rng.choices(keys, k=len(range(number, jobs, minutes))):
            if key.tenant == _TENANTS[0]:
                key = key._replace(batch=f"day-{age.days}")
            sample = rng.choice(samples)
            for totals, start in starts:
                totals[start, key].add(sums, sample)
    with box.db.transaction() as connection:
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        for step, totals in tallies.items():
            rollups.add(box.db, connection, step, totals)
        connection.exec_driver_sql("ANALYZE rollups")


def _timings(rng: random.Random) -> dict[str, float]:
    """Return random stage times for a clip of one of three sizes, which may have waited hours."""
    denoise = rng.choice((5, 50, 185)) * rng.uniform(0.9, 1.1)
    shares = {"text": 0.002, "decode": 0.04, "encode": 0.04, "check": 0.005, "upload": 0.002}
    stages = {name: denoise * share * rng.lognormvariate(0, 0.2) for name, share in shares.items()}
    stages |= {"denoise": denoise, "queued": rng.lognormvariate(3, 2.5)}
    return stages | {"total": sum(stages.values())}
