"""A job's attempts, its batch and its retries, and submitting its request again."""

from collections.abc import Iterator

import sqlalchemy as sa

from ..spec.admin import Attempt, Attempts, Relations
from ..spec.job import Failure, Job, Tenant
from ..spec.request import parse_request
from .db.database import Database, Row
from .db.tables import JobRecord, attempts, batch_rows, clips, jobs, lanes
from .errors import Conflict
from .fleet.replicas import worker_of
from .queue import views
from .service import JobService

# A retry's idempotency key makes a second click harmless, and also links it to the job before.
_RETRY_KEY = "retry of "
_RETRIED = ("failed", "cancelled")


def attempts_of(service: JobService, job_id: str, tenant: str | None) -> Attempts:
    job = views.find(service.db, job_id, tenant)
    query = sa.select(attempts).filter_by(job_id=job.id).order_by(attempts.c.attempt)
    with service.db.connect() as connection:
        found = [
            Attempt(
                **row._asdict(),
                number=row.attempt,
                worker=worker_of(row.replica_id),
                replica=row.replica_id,
                error=row.error_code and Failure(code=row.error_code, message=row.error_message),
            )
            for row in connection.execute(query)
        ]
    if (
        job.status == "running"
        and job.replica_id
        and job.claimed_at
        and all(each.number < job.attempt for each in found)
    ):
        running = Attempt(
            number=job.attempt,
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
    key = job.idempotency_key or ""
    with db.connect() as connection:
        identity = connection.scalar(
            sa.union_all(
                sa.select(batch_rows.c.identity).filter_by(job_id=job.id),
                sa.select(clips.c.identity).filter_by(job_id=job.id),
            )
        )
        _, output_index, row_id = identity.split("/", 2) if identity else (None, None, None)
        return Relations(
            batch=_batch_of(connection, job),
            row_id=row_id,
            output_index=output_index,
            retry_of=key.removeprefix(_RETRY_KEY) if key.startswith(_RETRY_KEY) else None,
            retries=[each.id for each in _retries(connection, job)],
        )


def retry(service: JobService, job_id: str, base_url: str | None) -> Job:
    """Makes a new job for the same tenant, since a job that has ended never changes its result.

    If an earlier retry is still under way or has succeeded, that is returned instead.
    """
    job = views.find(service.db, job_id, None)
    if job.status not in _RETRIED:
        raise Conflict(f"Job {job_id} is {job.status}; only a failed or cancelled one is retried")
    with service.db.connect() as connection:
        if batch := _batch_of(connection, job):
            raise Conflict(f"Job {job_id} is a row of batch {batch}; retry the batch")
        in_vain = [each.id for each in _retries(connection, job) if each.status in _RETRIED]
    request = parse_request(service.texts.unpack(job.request, job.request_negative))
    key = _RETRY_KEY + [job_id, *in_vain][-1]
    return service.submit(request, Tenant(job.tenant), idempotency_key=key, base_url=base_url)


def _batch_of(connection: sa.Connection, job: JobRecord) -> str | None:
    return connection.scalar(sa.select(lanes.c.batch).filter_by(id=job.lane_id)) or None


def _retries(connection: sa.Connection, job: JobRecord) -> Iterator[Row]:
    """The job's retry, then the retry of that, and so on."""
    query, last = sa.select(jobs.c.id, jobs.c.status).filter_by(tenant=job.tenant), job.id
    while found := connection.execute(query.filter_by(idempotency_key=_RETRY_KEY + last)).first():
        yield found
        last = found.id
