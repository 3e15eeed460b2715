"""Appends usage to the ledger, inside the transaction that ends the attempt or the job."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from ...spec.job import Status, flag_of
from ..db.database import Database, now
from ..db.tables import JobRecord, has_status, jobs, lanes, ledger, replicas
from ..fleet.replicas import ReplicaInfo

UPTIME_SECONDS = 2.0
"""How often a worker records its uptime. One that is killed loses at most this much."""

_OF_JOBS = jobs.join(lanes).outerjoin(replicas, replicas.c.id == jobs.c.replica_id)
_SIBLINGS = replicas.alias()
_NODE_GPUS = sa.select(sa.func.sum(_SIBLINGS.c.gpus)).where(_SIBLINGS.c.worker == replicas.c.worker)

_NODE = sa.func.coalesce(_NODE_GPUS.scalar_subquery(), jobs.c.provenance["gpus"].as_integer(), 1)
# GPU time is spread from the claim until it last grew. An attempt may end much later, as when its
# upload waits or its worker was killed.
_BUSY_UNTIL = sa.func.coalesce(jobs.c.busy_until, jobs.c.claimed_at)
_SPENT = sa.bindparam("spent", type_=sa.Double)

_RUNNING = (
    sa.select(
        sa.literal("attempt").label("kind"),
        jobs.c.pool,
        jobs.c.provenance["layout"].as_string().label("layout"),
        jobs.c.tenant,
        lanes.c.batch,
        jobs.c.claimed_at.label("began_at"),
        _NODE.label("node_gpus"),
        sa.func.coalesce(replicas.c.home, jobs.c.pool).label("home"),
        replicas.c.layout.label("home_layout"),
    )
    .select_from(_OF_JOBS)
    .where(has_status("running"))
)
RUNNING_SO_FAR = _RUNNING.add_columns(
    _BUSY_UNTIL.label("ended_at"),
    sa.literal("running").label("outcome"),
    sa.null().label("error_code"),
    jobs.c.attempt_gpu_seconds.label("gpu_seconds"),
)
"""The running attempts, in the form of ledger entries."""

_ENDING = _RUNNING.where(jobs.c.id == sa.bindparam("job_id")).add_columns(
    sa.case((jobs.c.attempt_gpu_seconds < _SPENT, now()), else_=_BUSY_UNTIL).label("ended_at"),
    sa.bindparam("how", type_=sa.Text).label("outcome"),
    sa.bindparam("code", type_=sa.Text).label("error_code"),
    _SPENT.label("gpu_seconds"),
)
_ATTEMPT = ledger.insert().from_select(_ENDING.selected_columns.keys(), _ENDING)
_BATCH = sa.select(lanes.c.batch).where(lanes.c.id == sa.bindparam("lane_id")).scalar_subquery()
_JOB = ledger.insert().values(kind="job", jobs=1, batch=_BATCH, ended_at=now())


def record_attempt(
    connection: sa.Connection, job_id: str, outcome: str, gpu_seconds: float, code: str | None
) -> None:
    """Record the end of a job's attempt. Call this while its status is still `running`."""
    connection.execute(
        _ATTEMPT, {"job_id": job_id, "how": outcome, "code": code, "spent": gpu_seconds}
    )


def record_rest(
    connection: sa.Connection, job: JobRecord, outcome: str, gpu_seconds: float
) -> None:
    """Record time that an attempt has used just now, after it ended."""
    gpus = (job.provenance or {}).get("gpus", 1)
    node = sa.select(replicas.c.home, replicas.c.layout, _NODE_GPUS.scalar_subquery())
    found = connection.execute(node.filter_by(id=job.replica_id)).first()
    home, home_layout, node_gpus = found or (job.pool, None, gpus)
    entry = ledger.insert().values(
        kind="attempt",
        pool=job.pool,
        layout=job.layout,
        tenant=job.tenant,
        batch=_BATCH,
        began_at=now(-gpu_seconds / gpus),
        ended_at=now(),
        outcome=outcome,
        gpu_seconds=gpu_seconds,
        node_gpus=node_gpus,
        home=home,
        home_layout=home_layout,
    )
    connection.execute(entry, {"lane_id": job.lane_id})


def record_end(
    connection: sa.Connection,
    job: JobRecord,
    status: Status,
    error_code: str | None,
    output: Mapping[str, Any] | None,
    timings: Mapping[str, float],
) -> None:
    """Record that a job has ended. `output` describes its clip, if it has made one."""
    entry = {
        "pool": job.pool,
        "layout": job.layout,
        "tenant": job.tenant,
        "lane_id": job.lane_id,
        "began_at": job.created_at,
        "outcome": status,
        "error_code": error_code,
    }
    if output:
        queued = ((job.started_at or job.created_at) - job.created_at).total_seconds()
        entry["timings"] = {**timings, "queued": queued}
        if flag_of(output["checks"]):
            entry["outcome"] = "flagged"
        elif output["num_frames"] > 1:
            entry["video_seconds"] = output["num_frames"] / output["fps"]
    connection.execute(_JOB, entry)


def record_cancelled(connection: sa.Connection, job_ids: Collection[str]) -> None:
    """Record that many jobs were cancelled, with one entry for each lane."""
    lane = lanes.c.pool, lanes.c.tenant, lanes.c.batch
    query = sa.select(*lane, sa.func.count().label("jobs")).join_from(jobs, lanes)
    counts = connection.execute(query.where(jobs.c.id.in_(job_ids)).group_by(*lane)).mappings()
    insert = ledger.insert().values(
        kind="job", outcome="cancelled", layout="", began_at=now(), ended_at=now()
    )
    for count in counts.all():
        connection.execute(insert, dict(count))


def record_deletion(connection: sa.Connection, job_ids: Collection[str]) -> None:
    """Record the unfinished ones among these jobs as cancelled. Call this before deleting them."""
    query = sa.select(*jobs.c["id", "status", "attempt_gpu_seconds"]).order_by(jobs.c.id)
    query = query.where(jobs.c.id.in_(job_ids), jobs.c.finished_at.is_(None))
    unfinished = connection.execute(query.with_for_update()).all()
    for job in unfinished:
        if job.status == "running":
            record_attempt(connection, job.id, "cancelled", job.attempt_gpu_seconds, None)
    if unfinished:
        record_cancelled(connection, [job.id for job in unfinished])


class Meter:
    """Records the time for which a worker holds its GPUs, loading and draining included."""

    def __init__(self, db: Database, joining: Sequence[ReplicaInfo]) -> None:
        self._db, self._pool = db, joining[0].pools[0]
        self._gpus_by_layout: Counter[str] = Counter()
        for replica in joining:
            self._gpus_by_layout[replica.layout] += replica.gpus
        self._since, self._lock = time.monotonic(), threading.Lock()

    def record_uptime(self) -> None:
        """Record the time since the last entry, which includes any outage of the database."""
        with self._lock, self._db.connect() as connection:
            seconds = time.monotonic() - self._since
            entry = {"kind": "uptime", "pool": self._pool, "tenant": "", "batch": ""}
            span = {
                "began_at": now(-seconds),
                "ended_at": now(),
                "node_gpus": self._gpus_by_layout.total(),
            }
            by_layout = [
                {**entry, **span, "layout": layout, "gpu_seconds": seconds * gpus}
                for layout, gpus in self._gpus_by_layout.items()
            ]
            connection.execute(ledger.insert().values(by_layout))
            self._since += seconds
