"""What a claim, a poll and a list cost behind a short queue and behind a long one.

They are timed in the job layer: over HTTP, a constant overhead would flatter the ratio.
"""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median

import sqlalchemy as sa

from ...jobs.fleet import pools
from ...jobs.fleet.replicas import ReplicaInfo
from ...jobs.queue import scheduling, transitions
from ...jobs.settings import Settings
from ...spec.binding import binding_of
from ...spec.job import DEFAULT_POOL, Tenant
from ...spec.presets import RANDOM_MODELS
from ...spec.request import JobRequest
from .figures import Figure
from .sandbox import Sandbox, sandbox

SHORT = 1000
_CALLS_A_ROUND = 60
_TENANTS = [f"tenant-{number}" for number in range(20)]
_REQUEST = JobRequest(prompt="A robot arm stacks three wooden blocks", seed=1)

# Copies of the lane's first job. One tenant owns 95% of them, the case that misleads a planner.
FILL = sa.text("""
    INSERT INTO jobs (id, status, lane_id, place, pool, priority, tenant, request, work, steps,
                      created_at)
    SELECT left(id, 18) || lpad(to_hex(n), 14, '0'), status, lane_id, place + n, pool, priority,
           tenant, request, work, steps, created_at + n * interval '1 microsecond'
    FROM jobs, generate_series(1, :copies) n WHERE id = :id
""")


def measure(settings: Settings, jobs: int, rounds: int) -> list[Figure]:
    with sandbox(settings) as first, sandbox(settings) as second:
        queues = _Backlog(first, SHORT), _Backlog(second, jobs)
        for _ in range(rounds):
            for queue in queues:
                queue.take_round()
    figures = []
    for name in queues[0].seconds:
        short, long = (1000 * median(queue.seconds[name]) for queue in queues)
        detail = f"{long:.2f} ms at {jobs:,} queued, {short:.2f} ms at {SHORT:,}"
        figures.append(
            Figure(f"{name}, long over short queue", long / short, "x", detail, at_most=2)
        )
    return figures


class _Backlog:
    def __init__(self, box: Sandbox, jobs: int) -> None:
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self._service, self._db = box.service, box.db
        card = RANDOM_MODELS["random:nano"]
        self._member = ReplicaInfo("bench.0", "bench", (DEFAULT_POOL,), binding_of(card), "", 1, 60)
        pools.join(self._db, card, [self._member])
        few = jobs // 20 // (len(_TENANTS) - 1)
        with self._db.connect() as connection:
            for tenant in _TENANTS:
                count = jobs - few * (len(_TENANTS) - 1) if tenant == _TENANTS[0] else few
                first = self._service.submit(_REQUEST, Tenant(tenant))
                connection.execute(FILL, {"id": first.id, "copies": count - 1})
            connection.exec_driver_sql("ANALYZE jobs")  # as autovacuum does within a minute
            sample = sa.text("SELECT id FROM jobs ORDER BY random() LIMIT 900")
            self._ids = connection.scalars(sample).all()

    def take_round(self) -> None:
        service, chance = self._service, random.Random(len(self.seconds["claim"]))
        for _ in range(_CALLS_A_ROUND):
            started = time.perf_counter()
            claim = scheduling.claim(self._db, self._member, {"layout": ""}, bulk_share=0.1)
            self.seconds["claim"].append(time.perf_counter() - started)
            assert claim
            transitions.cancel(self._db, claim.job.id)
            service.submit(_REQUEST, Tenant(claim.job.tenant))  # to keep the depth
            self._time("poll", lambda: service.get(chance.choice(self._ids), None))
            self._time("first page", lambda: service.list(_TENANTS[0]))

    def _time(self, name: str, call: Callable[[], object]) -> None:
        started = time.perf_counter()
        call()
        self.seconds[name].append(time.perf_counter() - started)
