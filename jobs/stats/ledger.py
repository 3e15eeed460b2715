"""Entering what happens, inside the transactions that make it happen."""

import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from ...spec.job import Status, flag_of
from ..db.database import Database, now
from ..db.tables import has_status, jobs, lanes, ledger, replicas
from ..fleet.replicas import ReplicaInfo

Row = sa.Row[*tuple[Any, ...]]

UPTIME_SECONDS = 2.0
"""How often a worker enters its uptime. One that is killed loses at most this much."""

_OF_JOBS = jobs.join(lanes).outerjoin(replicas, replicas.c.id == jobs.c.replica_id)
_SIBLINGS = replicas.alias()
_NODE_GPUS = sa.select(sa.func.sum(_SIBLINGS.c.gpus)).where(_SIBLINGS.c.worker == replicas.c.worker)

RUNNING = (
    sa.select(
        sa.literal("attempt").label("kind"),
        jobs.c.pool,
        jobs.c.provenance["layout"].as_string().label("layout"),
        jobs.c.tenant,
        lanes.c.batch,
        jobs.c.claimed_at.label("began_at"),
        now().label("ended_at"),
        sa.func.coalesce(
            _NODE_GPUS.scalar_subquery(), jobs.c.provenance["gpus"].as_integer(), 1
        ).label("node_gpus"),
        sa.func.coalesce(replicas.c.home, jobs.c.pool).label("home"),
    )
    .select_from(_OF_JOBS)
    .where(has_status("running"))
)
"""The attempts that run, as entries that lack only their outcome and GPU seconds."""

_ENDING = RUNNING.where(jobs.c.id == sa.bindparam("job_id")).add_columns(
    sa.bindparam("how", type_=sa.Text).label("outcome"),
    sa.bindparam("code", type_=sa.Text).label("error_code"),
    sa.bindparam("spent", type_=sa.Double).label("gpu_seconds"),
)
_ATTEMPT = ledger.insert().from_select(_ENDING.selected_columns.keys(), _ENDING)
_BATCH = sa.select(lanes.c.batch).where(lanes.c.id == sa.bindparam("lane_id")).scalar_subquery()
_JOB = ledger.insert().values(kind="job", jobs=1, batch=_BATCH, ended_at=now())


def record_attempt(
    connection: sa.Connection, job_id: str, outcome: str, gpu_seconds: float, code: str | None
) -> None:
    """While its job is still running."""
    connection.execute(
        _ATTEMPT, {"job_id": job_id, "how": outcome, "code": code, "spent": gpu_seconds}
    )


def record_end(
    connection: sa.Connection, job: Row, status: Status, changes: Mapping[str, Any]
) -> None:
    """Of a job whose columns have had `changes` made to them."""
    entry = {
        "pool": job.pool,
        "layout": job.provenance["layout"] if job.provenance else "",
        "tenant": job.tenant,
        "lane_id": job.lane_id,
        "began_at": job.created_at,
        "outcome": status,
        "error_code": changes.get("error_code"),
    }
    if output := changes.get("output"):
        queued = (job.started_at - job.created_at).total_seconds()
        entry["timings"] = {**changes["timings"], "queued": queued}
        if flag_of(output["checks"]):
            entry["outcome"] = "flagged"
        elif output["num_frames"] > 1:
            entry["video_seconds"] = output["num_frames"] / output["fps"]
    connection.execute(_JOB, entry)


def record_cancelled(connection: sa.Connection, job_ids: Collection[str]) -> None:
    """Of many queued jobs: one entry for each lane."""
    lane = lanes.c.pool, lanes.c.tenant, lanes.c.batch
    query = sa.select(*lane, sa.func.count().label("jobs")).join_from(jobs, lanes)
    counts = connection.execute(query.where(jobs.c.id.in_(job_ids)).group_by(*lane)).mappings()
    insert = ledger.insert().values(
        kind="job", outcome="cancelled", layout="", began_at=now(), ended_at=now()
    )
    for count in counts.all():
        connection.execute(insert, dict(count))


def record_deletion(connection: sa.Connection, job_ids: Collection[str]) -> None:
    """Before jobs are deleted: the time of those that run has been spent all the same."""
    running = sa.select(jobs.c.id, jobs.c.attempt_gpu_seconds).where(has_status("running"))
    for job_id, spent in connection.execute(
        running.where(jobs.c.id.in_(job_ids)).with_for_update()
    ).all():
        record_attempt(connection, job_id, "cancelled", spent, None)


class Meter:
    """Enters the time for which a worker holds its GPUs, loading and draining included."""

    def __init__(self, db: Database, joining: Sequence[ReplicaInfo]) -> None:
        self._db, self._first = db, joining[0]
        self._gpus = sum(replica.gpus for replica in joining)
        self._since, self._lock = time.monotonic(), threading.Lock()

    def record_uptime(self) -> None:
        """What an outage keeps from one entry goes into the next."""
        with self._lock, self._db.connect() as connection:
            seconds = time.monotonic() - self._since
            key = {"pool": self._first.pools[0], "layout": self._first.layout}
            connection.execute(
                ledger.insert().values(
                    kind="uptime",
                    **key,
                    tenant="",
                    batch="",
                    began_at=now(-seconds),
                    ended_at=now(),
                    gpu_seconds=seconds * self._gpus,
                    node_gpus=self._gpus,
                )
            )
            self._since += seconds
