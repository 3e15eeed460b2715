"""Measures how claiming, polling and listing slow down with many jobs or many batches.

They are timed in the job layer, since the constant overhead of HTTP would hide a slowdown.
"""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median

import sqlalchemy as sa

from ...jobs.batches.service import BatchService
from ...jobs.fleet import pools
from ...jobs.fleet.replicas import ReplicaInfo
from ...jobs.queue import scheduling, transitions
from ...jobs.settings import Settings
from ...spec.batch import NewBatch, NewRows
from ...spec.binding import binding_of
from ...spec.job import DEFAULT_POOL, Tenant
from ...spec.request import JobRequest
from .figures import Figure
from .sandbox import CARD, PROMPT, Sandbox, sandbox

SHORT = 1000
_CALLS_PER_ROUND = 60
_PAGE = 20
_TENANTS = [f"tenant-{number}" for number in range(20)]

_REPLICA = ReplicaInfo("bench.0", "bench", (DEFAULT_POOL, "rare"), binding_of(CARD), "", 1, 60)
_REQUEST = JobRequest(prompt=PROMPT, seed=1)
# At the default of a million jobs, these give 50,000 completed batches and 5,000 waiting ones.
_JOBS_PER_COMPLETED_BATCH, _JOBS_PER_WAITING_BATCH = 20, 200

# This queues many copies of one job behind it.
FILL = sa.text("""
    INSERT INTO jobs (id, status, lane_id, place, pool, priority, tenant, request, work, steps,
                      created_at)
    SELECT left(id, 18) || lpad(to_hex(n), 14, '0'), status, lane_id, place + n, pool, priority,
           tenant, request, work, steps, created_at + n * interval '1 microsecond'
    FROM jobs, generate_series(1, :copies) n WHERE id = :id
""")
# This makes batches of two jobs each, spread over the tenants, from the first job's request.
_ADD_BATCHES = sa.text("""
    WITH new_shares AS (
        INSERT INTO shares (pool, priority, tenant)
        SELECT 'default', 'bulk', 'tenant-' || n FROM generate_series(0, 19) n
        ON CONFLICT DO NOTHING
    ), new_lanes AS (
        INSERT INTO lanes (pool, priority, tenant, batch, open)
        SELECT 'default', 'bulk', 'tenant-' || n % 20, 'batch-' || n, :waiting
        FROM generate_series(1, :count) n RETURNING *
    ), new_batches AS (
        INSERT INTO batches (tenant, name, pool, lane_id, state, closed, binding, total, cancelled,
                             created_at, resumed_at, completed_at)
        SELECT tenant, batch, pool, id, 'active', true, :binding, 2,
               CASE WHEN open THEN 0 ELSE 2 END, now(), now(), CASE WHEN NOT open THEN now() END
        FROM new_lanes
    )
    INSERT INTO jobs (id, status, lane_id, place, pool, priority, tenant, request, work, steps,
                      created_at, finished_at)
    SELECT 'job_' || lpad(to_hex(2 * lane.id + n), 28, '0'),
           CASE WHEN open THEN 'queued' ELSE 'cancelled' END, lane.id, n, lane.pool, lane.priority,
           lane.tenant, request, work, steps, created_at, CASE WHEN NOT open THEN now() END
    FROM new_lanes lane, generate_series(1, 2) n, (SELECT * FROM jobs ORDER BY id LIMIT 1) first
""")


def measure(settings: Settings, jobs: int, rounds: int) -> list[Figure]:
    """Compare a queue of `jobs` jobs with a short one."""
    with sandbox(settings) as first, sandbox(settings) as second:
        short, long = _SingleJobs(first, SHORT), _SingleJobs(second, jobs)
        return _compare(short, [long], rounds)


def measure_batches(settings: Settings, jobs: int, rounds: int) -> list[Figure]:
    """Compare queues that have many completed or waiting batches with one that has one batch."""
    with sandbox(settings) as first, sandbox(settings) as second, sandbox(settings) as third:
        rows = _CALLS_PER_ROUND * rounds + SHORT
        one = _Batches(first, rows, 0, waiting=True)
        completed = _Batches(second, rows, jobs // _JOBS_PER_COMPLETED_BATCH, waiting=False)
        waiting = _Batches(third, rows, jobs // _JOBS_PER_WAITING_BATCH, waiting=True)
        return _compare(one, [completed, waiting], rounds)


class _Queue:
    """A filled queue, and the times that claims and other calls have taken on it."""

    def __init__(self, box: Sandbox, label: str) -> None:
        self.label = label
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.calls: dict[str, Callable[[], object]] = {}
        self._service, self._db = box.service, box.db
        pools.join(self._db, CARD, [_REPLICA])

    def time_round(self) -> None:
        for _ in range(_CALLS_PER_ROUND):
            started = time.perf_counter()
            claim = scheduling.claim(self._db, _REPLICA, {"layout": ""}, bulk_share=0.1)
            self.seconds["claim"].append(time.perf_counter() - started)
            assert claim
            transitions.cancel(self._db, claim.job.id)
            self._replace(Tenant(claim.job.tenant))
            for name, call in self.calls.items():
                started = time.perf_counter()
                call()
                self.seconds[name].append(time.perf_counter() - started)

    def _replace(self, tenant: Tenant) -> None:
        """Replace a claimed job, in a queue that has to keep its length."""

    def _analyze(self) -> None:
        """Update Postgres's statistics now, as autovacuum would within a minute."""
        with self._db.transaction(deadline=False) as connection:
            connection.exec_driver_sql("ANALYZE jobs, lanes, shares, batches")


class _SingleJobs(_Queue):
    """A queue in which one tenant owns 95% of the jobs, which misleads a query planner."""

    def __init__(self, box: Sandbox, jobs: int) -> None:
        super().__init__(box, f"{jobs:,} queued jobs")
        service, owner = self._service, _TENANTS[0]
        # The jobs that the filters look for are the oldest, and so lie behind all the others.
        for rare in ({"pool": "rare"}, {"priority": "bulk"}) * (_PAGE + 1):
            job = service.submit(_REQUEST.model_copy(update=rare), Tenant(owner))
            service.cancel(job.id, None)
        few = jobs // 20 // (len(_TENANTS) - 1)
        for tenant in _TENANTS:
            count = jobs - few * (len(_TENANTS) - 1) if tenant == owner else few
            first = service.submit(_REQUEST, Tenant(tenant))
            with self._db.transaction(deadline=False) as connection:
                connection.execute(FILL, {"id": first.id, "copies": count - 1})
        self._analyze()
        with self._db.transaction(deadline=False) as connection:
            ids = connection.scalars(
                sa.text("SELECT id FROM jobs ORDER BY random() LIMIT 900")
            ).all()
        rng = random.Random(0)
        self.calls = {
            "poll": lambda: service.get(rng.choice(ids), None),
            "first page": partial(service.list, owner),
            "page by pool": partial(service.list, owner, pool="rare"),
            "page by priority": partial(service.list, owner, priority="bulk"),
            "admin's page by pool": partial(service.list, None, pool="rare"),
            "admin's page by priority": partial(service.list, None, priority="normal"),
        }

    def _replace(self, tenant: Tenant) -> None:
        self._service.submit(_REQUEST, tenant)


class _Batches(_Queue):
    """A queue with one waiting batch of `rows` rows, and `others` small batches."""

    def __init__(self, box: Sandbox, rows: int, others: int, *, waiting: bool) -> None:
        state = "waiting" if waiting else "completed"
        super().__init__(box, f"{others:,} {state} batches" if others else "one batch")
        batches, owner = BatchService(self._service), Tenant(_TENANTS[0])
        batches.open(owner.name, NewBatch(name="first"))
        for row in range(0, rows, SHORT):
            new = [{"id": number, "prompt": _REQUEST.prompt} for number in range(row, row + SHORT)]
            batches.add_rows(owner, "first", NewRows(rows=new))
        if others:
            with self._db.transaction(deadline=False) as connection:
                values = {"count": others, "waiting": waiting, "binding": _REPLICA.binding}
                connection.execute(_ADD_BATCHES, values)
        self._analyze()
        self.calls = {"first page": partial(self._service.list, None, status="queued")}


def _compare(base: _Queue, others: list[_Queue], rounds: int) -> list[Figure]:
    for _ in range(rounds):
        for queue in (base, *others):
            queue.time_round()
    figures = []
    for other in others:
        for name, seconds in other.seconds.items():
            small, large = 1000 * median(base.seconds[name]), 1000 * median(seconds)
            detail = (
                f"{large:.2f} ms (the slowest {1000 * max(seconds):.0f}), "
                f"and {small:.2f} ms with {base.label}"
            )
            figures.append(Figure(f"{name}, {other.label}", large / small, "x", detail, at_most=2))
    return figures
