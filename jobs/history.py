"""Lists a job's attempts, and submits a failed job's request again."""

import sqlalchemy as sa

from ..spec.admin import Attempt, Attempts
from ..spec.job import UNFINISHED, Failure, Job, Tenant
from ..spec.request import parse_request
from .db.tables import attempts, lanes
from .errors import Conflict
from .fleet.replicas import worker_of
from .queue import views
from .service import JobService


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


def retry(service: JobService, job_id: str, base_url: str | None) -> Job:
    """Makes a new job for the same tenant, since a job that has ended never changes its result."""
    job = views.find(service.db, job_id, None)
    if job.status in (*UNFINISHED, "succeeded"):
        raise Conflict(f"Job {job_id} is {job.status}; only a failed or cancelled one is retried")
    with service.db.connect() as connection:
        batch = connection.scalar(sa.select(lanes.c.batch).filter_by(id=job.lane_id))
    if batch:
        raise Conflict(f"Job {job_id} is a row of batch {batch}; retry the batch")
    request = parse_request(service.texts.unpack(job.request, job.request_negative))
    # The key makes a second click harmless.
    key = f"retry of {job_id}"
    return service.submit(request, Tenant(job.tenant), idempotency_key=key, base_url=base_url)
