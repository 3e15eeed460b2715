"""The routes for operators: usage, workers, a pool's demand, and a job's attempts."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from ..jobs import history
from ..jobs.db.tables import KEY
from ..jobs.errors import Conflict, NotFound
from ..jobs.fleet import workers
from ..jobs.stats import depth
from ..jobs.stats.buckets import Timeline
from ..jobs.stats.query import StatsRequest, stats
from ..spec.admin import Attempts, Demand, Dimension, Stats, Worker, Workers
from ..spec.errors import InvalidRequest
from ..spec.filters import Name
from ..spec.job import Job
from .dependencies import Admin, Service
from .errors import documented
from .wire import json_response

router = APIRouter(prefix="/admin", tags=["Admin"])

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


class StatsQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    window: Annotated[str, Field(pattern="^[1-9][0-9]{0,7}[smhd]?$")] | None = None
    """The length of the period, such as `15m`, `24h` or `30d`. The default is 24 hours."""
    since: datetime | None = None
    """The start of the period, instead of `window`. It is in UTC unless it has an offset."""
    until: datetime | None = None
    """The end of the period. The default is now."""
    group_by: Dimension | None = None
    limit: int = Field(100, ge=1, le=10_000)
    """The most groups in the answer."""
    pool: Name | None = None
    layout: Name | None = None
    tenant: Name | None = None
    batch: Name | None = None
    node_price: Annotated[float, Field(ge=0, le=1e12)] | None = None
    """What one worker's GPUs cost an hour. The default is `REELQ_NODE_PRICE`."""

    def period(self, now: datetime) -> tuple[datetime, datetime]:
        """Return the start and the end of the period."""
        until = min(_in_utc(self.until), now) if self.until else now
        if self.since and self.window:
            raise InvalidRequest("window: give this or since, not both")
        if self.since:
            return _in_utc(self.since), until
        window = self.window or "24h"
        unit = _UNITS.get(window[-1], "seconds")
        length = timedelta(**{unit: int(window.rstrip("smhd"))})
        try:
            return until - length, until
        except OverflowError:
            raise InvalidRequest(f"window: {window} reaches too far back") from None


def _in_utc(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@router.get("/stats", response_model=Stats)
def get_stats(admin: Admin, service: Service, query: Annotated[StatsQuery, Query()]) -> Response:
    """Get queue depth, latency, throughput, failures and cost. Deleted jobs still count."""
    now = service.db.time()
    since, until = query.period(now)
    request = StatsRequest(
        window=Timeline.covering(since, until, now),
        only=query.model_dump(include=set(KEY), exclude_none=True),
        group_by=query.group_by,
        most_groups=query.limit,
        node_price=service.settings.node_price if query.node_price is None else query.node_price,
    )
    return json_response(stats(service.db, request))


@router.get("/workers")
def list_workers(admin: Admin, service: Service) -> Workers:
    """List the live workers, the lost ones, and the pools whose jobs no replica can take."""
    return workers.describe(service.db)


@router.post("/workers/{name}/drain", responses=documented(NotFound))
def drain_worker(name: str, admin: Admin, service: Service) -> Worker:
    """Have a worker finish its jobs and take no new ones. It keeps running."""
    return workers.set_drained(service.db, name, True)


@router.post("/workers/{name}/resume", responses=documented(NotFound))
def resume_worker(name: str, admin: Admin, service: Service) -> Worker:
    """Let a drained worker take jobs again."""
    return workers.set_drained(service.db, name, False)


@router.post("/workers/{name}/forget", status_code=204, responses=documented(NotFound, Conflict))
def forget_worker(name: str, admin: Admin, service: Service) -> None:
    """Stop listing a lost worker. That happens by itself after a day."""
    workers.forget(service.db, name)


@router.get("/pools/{name}/demand")
def get_demand(name: str, admin: Admin, service: Service) -> Demand:
    """Count the jobs that want a replica of this pool, for an autoscaler."""
    return Demand(jobs=depth.demand(service.db, name))


@router.get("/jobs/{job_id}/attempts", responses=documented(NotFound))
def list_attempts(job_id: str, admin: Admin, service: Service) -> Attempts:
    """List a job's attempts: where each ran, and how it ended."""
    return history.attempts_of(service, job_id, None)


@router.post("/jobs/{job_id}/retry", status_code=202, responses=documented(NotFound, Conflict))
def retry_job(job_id: str, http: Request, admin: Admin, service: Service) -> Job:
    """Queue a failed or cancelled job's request again, as a new job.

    Repeating the call returns that same job, unless it too has failed or was cancelled.
    """
    return history.retry(service, job_id, str(http.base_url))
