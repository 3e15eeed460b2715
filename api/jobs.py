"""The routes that submit, follow, fetch and remove jobs."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from ..jobs import history
from ..jobs.errors import Conflict, NotFound, QueueFull
from ..spec.admin import Attempts
from ..spec.filters import JobFilter, Name
from ..spec.job import ACTIONS, VIDEO, Job, JobPage
from ..spec.request import JobRequest
from .bodies import body_of
from .capacity import in_tenant_thread, slot_of
from .dependencies import (
    LARGE_PAGES,
    Caller,
    IdempotencyKey,
    JobReader,
    KeyOrToken,
    Service,
    tenant_filter,
    while_authorized,
)
from .errors import documented
from .submission import submit
from .wire import (
    BINARY,
    PageQuery,
    Stalled,
    StoredFile,
    TooLarge,
    json_response,
    while_connected,
)

router = APIRouter(prefix="/jobs", tags=["Jobs"])

# The body is read by hand, so that its size is checked first and errors can name a remedy.
_CLIP = {kind: {"schema": BINARY} for kind in ("video/mp4", "image/png")}
_VIDEO: dict[int | str, dict[str, Any]] = {
    200: {"description": "The clip", "content": _CLIP},
    206: {"description": "The part of the file that `Range` asked for", "content": _CLIP},
    307: {"description": "`Location` is a presigned URL of the clip"},
}


class JobQuery(JobFilter, PageQuery):
    tenant: Name | None = None
    """With an admin key, list only this tenant's jobs. The default is all tenants."""


@router.post(
    "",
    status_code=202,
    response_model=Job,
    response_description="The job is stored; `Location` is its address",
    responses=documented(Conflict, Stalled, TooLarge, QueueFull),
    openapi_extra=body_of(JobRequest),
)
async def submit_job(
    http: Request, caller: KeyOrToken, service: Service, idempotency_key: IdempotencyKey = None
) -> Response:
    """Queue one clip. Fields that are left out take the model's defaults."""
    job = await submit(http, caller, service, idempotency_key)
    response = json_response(job, 202)
    response.headers["Location"] = service.links.public_path(f"/jobs/{job.id}")
    return response


@router.get("", response_model=JobPage, dependencies=LARGE_PAGES)
def list_jobs(
    http: Request, caller: Caller, service: Service, query: Annotated[JobQuery, Query()]
) -> Response:
    """List your jobs, newest first. Follow `next_cursor` until it is null."""
    tenant = tenant_filter(caller, query.tenant)
    parameters = query.model_dump(exclude={"tenant"})
    return json_response(service.list(tenant, base_url=str(http.base_url), **parameters))


@router.get("/{job_id}", response_model=Job, responses=documented(NotFound))
async def get_job(
    job_id: str,
    http: Request,
    caller: JobReader,
    service: Service,
    wait: Annotated[
        float,
        Query(ge=0, le=3600, description="Wait up to this many seconds for the job to end."),
    ] = 0,
) -> Response:
    """Get a job. Once it has succeeded, every call returns a newly signed `output.url`."""
    base_url = str(http.base_url)
    if wait:
        slot_of(http).start_waiting()
        waiting = service.wait(job_id, caller.scope, wait, base_url=base_url)
        job = await while_connected(http, while_authorized(http, waiting))
    else:
        job = await in_tenant_thread(http, service.get, job_id, caller.scope, base_url=base_url)
    return json_response(job)


@router.head("/{job_id}/video", include_in_schema=False)
@router.get(
    "/{job_id}/video", response_class=Response, responses=_VIDEO | documented(NotFound, Conflict)
)
def get_video(job_id: str, caller: JobReader, service: Service) -> Response:
    """Download the clip of a job that has succeeded. The answer may be a redirect."""
    return get_artifact(job_id, VIDEO, caller, service)


@router.head("/{job_id}/artifacts/{name}", include_in_schema=False)
@router.get(
    "/{job_id}/artifacts/{name}",
    response_class=Response,
    responses=_VIDEO | documented(NotFound, Conflict),
)
def get_artifact(job_id: str, name: str, caller: JobReader, service: Service) -> Response:
    """Download one of the job's `artifacts`, such as `video`. The answer may be a redirect."""
    if name == ACTIONS:  # It is small, and a page's script could not follow a redirect to S3.
        return json_response(service.actions(job_id, caller.scope))
    file = service.artifact(job_id, caller.scope, name)
    if isinstance(file, Path):
        stem = job_id if name == VIDEO else f"{job_id}.{name}"
        return StoredFile(file, filename=stem + file.suffix, content_disposition_type="inline")
    return RedirectResponse(file, headers={"Cache-Control": "no-store"})


@router.get("/{job_id}/attempts", responses=documented(NotFound))
def get_attempts(job_id: str, caller: Caller, service: Service) -> Attempts:
    """List a job's attempts: which worker ran each, and how it ended."""
    return history.attempts_of(service, job_id, caller.scope)


@router.post("/{job_id}/cancel", response_model=Job, responses=documented(NotFound, Conflict))
def cancel_job(job_id: str, http: Request, caller: JobReader, service: Service) -> Response:
    """Stop a queued or running job. One that has already succeeded or failed gets a 409."""
    return json_response(service.cancel(job_id, caller.scope, base_url=str(http.base_url)))


@router.delete("/{job_id}", status_code=204, responses=documented(NotFound))
def delete_job(job_id: str, caller: Caller, service: Service) -> None:
    """Remove a job in any state, with its files and its webhook deliveries."""
    service.delete(job_id, caller.scope)
