"""Serves the files in `static`, which hold no data and need no key, and what only the pages ask."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse, Response
from pydantic import BaseModel

from ...jobs import history
from ...jobs.auth.keys import Unauthorized
from ...jobs.errors import Broken, NotFound, Unavailable
from ...jobs.fleet import coverage, workers
from ...jobs.queue import views
from ...spec.admin import Relations, Standing, UnservedPool
from ...spec.filters import Name
from ...spec.job import VIDEO
from ...spec.request import Priority
from ..dependencies import Admin, Caller, Service, identify
from ..errors import error_response
from . import action_files

router = APIRouter(prefix="/dashboard", include_in_schema=False)
router.include_router(action_files.router)

_ROOT = Path(__file__).with_name("static")
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FILES = {path.relative_to(_ROOT).as_posix(): path for path in _ROOT.rglob("*")}
_HEADERS = {
    # Clips come from the store, wherever that is. Everything else comes from here.
    "Content-Security-Policy": (
        "default-src 'self'; img-src *; media-src *; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Download(BaseModel):
    name: str
    url: str


class JobLinks(Relations):
    downloads: dict[str, Download]
    """One for each of the job's artifacts."""


class SignedIn(BaseModel):
    tenant: str
    admin: bool
    read_only: bool
    key_id: str | None
    """Null on a server without keys."""
    max_priority: Priority


class Notices(BaseModel):
    unserved: list[UnservedPool]
    lost: list[str]
    """For an admin, the lost workers whose place no other has taken."""


@router.get("")
async def page(request: Request) -> Response:
    """Return the dashboard's page, even with a 401 or a 503.

    A browser cannot send a key when it opens a URL, so the page asks its user for one. In an outage
    the page says so, and keeps trying.
    """
    status, headers = 200, _HEADERS
    try:
        await identify(request)
    except (Unauthorized, Unavailable, Broken) as error:
        status = error_response(request.scope, error).status_code
        headers = _HEADERS | {"WWW-Authenticate": "Bearer"}
    return Response(_FILES["index.html"].read_bytes(), status, headers, "text/html")


@router.get("/static/{name:path}")
async def static_file(name: str) -> FileResponse:
    path = _FILES.get(name)
    if path is None or path.suffix not in _TYPES:
        raise NotFound("The dashboard has no such file")
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])


@router.get("/caller")
async def get_caller(caller: Caller) -> SignedIn:
    """Return whose key this is, and what it may do."""
    return SignedIn(
        tenant=caller.tenant.name,
        admin=caller.admin,
        read_only=caller.read_only,
        key_id=caller.key_id,
        max_priority=caller.tenant.max_priority,
    )


@router.get("/notices")
def get_notices(caller: Caller, service: Service) -> Notices:
    """Return the troubles that every page shows. A tenant gets those that hold up its own jobs."""
    if not caller.admin:
        return Notices(unserved=coverage.unserved_pools(service.db, caller.scope), lost=[])
    fleet = workers.describe(service.db)
    lost = [worker.name for worker in fleet.lost if not worker.replaced_by]
    return Notices(unserved=fleet.unserved, lost=lost)


@router.get("/tenants")
def list_tenants(admin: Admin, service: Service) -> list[str]:
    """List the tenants that have ever had a job."""
    return history.tenants(service.db)


@router.get("/standings")
def get_standings(
    job: Annotated[list[Name], Query(max_length=100)], caller: Caller, service: Service
) -> dict[str, Standing]:
    """Return what the status of each of these jobs leaves out, by its id."""
    return history.standings(service.db, job, caller.scope)


@router.get("/jobs/{job_id}/links")
def job_links(job_id: str, caller: Caller, service: Service) -> JobLinks:
    """Return the job's related jobs and batch, and a download link for each artifact."""
    job = views.find(service.db, job_id, caller.scope)
    downloads = {}
    for artifact, file in job.files.items():
        stem = job.id if artifact == VIDEO else f"{job.id}.{artifact}"
        name = stem + Path(file["key"]).suffix
        downloads[artifact] = Download(
            name=name, url=service.links.sign_download(file["key"], name)
        )
    return JobLinks(**dict(history.relations_of(service.db, job)), downloads=downloads)
