"""Reads a job's attempts, its batch and its retries, and submits its request again."""

from collections.abc import Collection, Iterator

import sqlalchemy as sa

from ..spec.admin import Attempt, Attempts, Relations, Standing
from ..spec.job import Failure, Job, Tenant
from ..spec.request import parse_request
from .db.database import Database, Row
from .db.tables import JobRecord, attempts, batch_rows, clips, jobs, lanes, shares
from .errors import Conflict
from .fleet.replicas import worker_of
from .fleet.workers import IS_PREEMPTED
from .queue import views
from .service import JobService

_RETRYABLE = ("failed", "cancelled")


def attempts_of(service: JobService, job_id: str, tenant: str | None) -> Attempts:
    """Return a job's attempts, oldest first, with the running one if there is any."""
    job = views.find(service.db, job_id, tenant)
    query = sa.select(attempts).filter_by(job_id=job.id).order_by(attempts.c.attempt)
    with service.db.connect() as connection:
        found = [_ended_attempt(row) for row in connection.execute(query)]
    # The running attempt may have ended between the two queries.
    has_ended = any(attempt.number >= job.attempt_number for attempt in found)
    if job.status == "running" and job.replica_id and job.claimed_at and not has_ended:
        running = Attempt(
            number=job.attempt_number,
            worker=worker_of(job.replica_id),
            replica=job.replica_id,
            layout=job.layout,
            outcome="running",
            error=None,
            gpu_seconds=job.attempt_gpu_seconds,
            started_at=job.claimed_at,
            ended_at=None,
        )
        found.append(running)
    return Attempts(data=found)


def relations_of(db: Database, job: JobRecord) -> Relations:
    """Return the job's batch and row, the job that it retries, and its own retries."""
    row_id = output_index = None
    with db.connect() as connection:
        retries = [later.id for later in _retries(connection, job)]
        latest = retries[-1] if retries else job.id  # A row passes from a job to its retry.
        of_current_row = sa.select(batch_rows.c.identity).filter_by(job_id=latest)
        of_earlier_clip = sa.select(clips.c.identity).filter_by(job_id=latest)
        if identity := connection.scalar(sa.union_all(of_current_row, of_earlier_clip)):
            _, output_index, row_id = identity.split("/", 2)
        return Relations(
            batch=_batch_of(connection, job),
            row_id=row_id,
            output_index=output_index,
            retry_of=job.retry_of,
            retries=retries,
        )


def standings(db: Database, job_ids: Collection[str], tenant: str | None) -> dict[str, Standing]:
    """Return the standing of those of these jobs that exist, and are `tenant`'s if one is given."""
    later = jobs.alias()
    retried = sa.exists().where(later.c.tenant == jobs.c.tenant, later.c.retry_of == jobs.c.id)
    query = sa.select(
        jobs.c.id,
        IS_PREEMPTED.label("preempted"),
        retried.label("retried"),
        sa.case((jobs.c.status == "cancelled", jobs.c.error_message)).label("cancelled_because"),
        jobs.c.tenant,
    )
    with db.connect() as connection:
        found = connection.execute(query.where(jobs.c.id.in_(job_ids))).all()
    return {job.id: Standing(**job._asdict()) for job in found if tenant in (None, job.tenant)}


def tenants(db: Database) -> list[str]:
    """Return the names of the tenants that have ever had a job."""
    with db.connect() as connection:
        return sorted(connection.scalars(sa.select(shares.c.tenant).distinct()))


def retry(service: JobService, job_id: str, base_url: str | None) -> Job:
    """Submit a failed or cancelled job's request as a new job of the same tenant.

    If an earlier retry is still under way or has succeeded, that is returned instead.
    """
    job = views.find(service.db, job_id, None)
    if job.status not in _RETRYABLE:
        raise Conflict(f"Job {job_id} is {job.status}; only a failed or cancelled one is retried")
    last_unsuccessful = job_id
    with service.db.connect() as connection:
        if batch := _batch_of(connection, job):
            raise Conflict(f"Job {job_id} is a row of batch {batch}; retry the batch")
        for later in _retries(connection, job):
            if later.status in _RETRYABLE:
                last_unsuccessful = later.id
    request = parse_request(service.texts.unpack(job.request, job.request_negative))
    tenant = Tenant(job.tenant)
    return service.submit(request, tenant, retry_of=last_unsuccessful, base_url=base_url)


def _ended_attempt(row: Row) -> Attempt:
    error = Failure(code=row.error_code, message=row.error_message) if row.error_code else None
    return Attempt(
        number=row.attempt,
        worker=worker_of(row.replica_id),
        replica=row.replica_id,
        layout=row.layout,
        outcome=row.outcome,
        error=error,
        gpu_seconds=row.gpu_seconds,
        started_at=row.started_at,
        ended_at=row.ended_at,
    )


def _batch_of(connection: sa.Connection, job: JobRecord) -> str | None:
    return connection.scalar(sa.select(lanes.c.batch).filter_by(id=job.lane_id)) or None


def _retries(connection: sa.Connection, job: JobRecord) -> Iterator[Row]:
    """Yield the `id` and `status` of the job's retry, then of the retry of that, and so on."""
    query = sa.select(jobs.c.id, jobs.c.status).filter_by(tenant=job.tenant)
    parent_id = job.id
    while child := connection.execute(query.filter_by(retry_of=parent_id)).first():
        yield child
        parent_id = child.id
