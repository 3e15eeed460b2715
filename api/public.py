"""The routes that need no key: health, and the signed links of a storage folder."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import anyio
from fastapi import APIRouter, Request
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

from ..jobs.errors import DatabaseUnavailable, StoreUnavailable, Unavailable
from ..jobs.service import JobService
from .capacity import in_tenant_thread, slot_of
from .dependencies import Service
from .errors import documented
from .uploads import AS_ATTACHMENT
from .wire import StoredFile

router = APIRouter(tags=["Health"])

HEALTH_SECONDS = 8
# A link names no tenant, so all downloads by link count as this one. No real name has brackets.
_LINK_HOLDERS = "(links)"


class _Check(NamedTuple):
    subject: str
    timeout_error: type[Unavailable]
    run: Callable[[], None]


class Health(BaseModel):
    status: Literal["healthy"] = "healthy"


class Readiness(BaseModel):
    status: Literal["ready"] = "ready"


class Liveness(BaseModel):
    status: Literal["alive"] = "alive"


@router.get("/", include_in_schema=False)
async def redirect_to_dashboard() -> RedirectResponse:
    return RedirectResponse("dashboard")


@router.api_route("/v1/health", methods=["GET", "HEAD"], include_in_schema=False)
@router.head("/health", include_in_schema=False)
@router.get("/health", responses=documented(Unavailable))
async def health(service: Service) -> Health:
    """Check that the database and the storage work and that a worker is ready.

    A 503 names the cause. This route is also at `/v1/health`.
    """
    workers = _Check("database", DatabaseUnavailable, service.check_workers)
    await _check([*_readiness_checks(service), workers])
    return Health()


@router.head("/health/ready", include_in_schema=False)
@router.get("/health/ready", responses=documented(Unavailable))
async def readiness(service: Service) -> Readiness:
    """Check only that the database and the storage work. Use this as a readiness probe."""
    await _check(_readiness_checks(service))
    return Readiness()


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live")
async def liveness() -> Liveness:
    """Check only that the API is up. Use this as a liveness probe."""
    return Liveness()


@router.api_route("/files/{key:path}", methods=["GET", "HEAD"], include_in_schema=False)
async def signed_file(
    key: str, http: Request, service: Service, expires: int = 0, signature: str = ""
) -> StoredFile:
    slot_of(http).charge_to(_LINK_HOLDERS)
    file = await in_tenant_thread(http, service.signed_file, key, expires, signature)
    return StoredFile(file, headers=AS_ATTACHMENT if key.startswith("uploads/") else None)


def _readiness_checks(service: JobService) -> list[_Check]:
    return [
        _Check("database", DatabaseUnavailable, service.check_database),
        _Check("storage", StoreUnavailable, service.check_store),
    ]


async def _check(checks: list[_Check]) -> None:
    """Run the checks in order, and raise if one fails or all together take too long."""
    deadline = anyio.current_time() + HEALTH_SECONDS
    for check in checks:
        with anyio.CancelScope(deadline=deadline) as waiting:
            await anyio.to_thread.run_sync(check.run, abandon_on_cancel=True)
        if waiting.cancelled_caught:
            raise check.timeout_error(
                f"The {check.subject} gave no answer in {HEALTH_SECONDS} seconds"
            )
