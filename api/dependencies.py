"""FastAPI dependencies of the routes. A route that takes `Caller` or `Admin` needs a key.

A token opens only the routes that take `KeyOrToken` or `JobReader`.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import Annotated, TypeVar

from fastapi import Depends, Header, Request
from fastapi.openapi.models import HTTPBearer
from fastapi.security.base import SecurityBase
from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection

from ..jobs.auth import tokens
from ..jobs.auth.keys import Identity, Unauthorized
from ..jobs.errors import DatabaseUnavailable, Forbidden
from ..jobs.queue import views
from ..jobs.service import JobService
from .access import Access
from .capacity import in_tenant_thread, slot_of
from .read_only import hide_webhook_urls, restrict

T = TypeVar("T")

RECHECK_SECONDS = 5


async def identify(request: HTTPConnection) -> Identity:
    """Return whose key or token the request has, or raise `Unauthorized`."""
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    # `Api-Key` is what OpenPI's client sends.
    secret = secret.strip() if scheme.lower() in ("bearer", "api-key") else ""
    # A browser's EventSource cannot send a header. A key never goes in a URL, since proxies log it.
    if not secret and request.scope["path"].endswith("/events"):
        secret = request.query_params.get("token", "")
        if secret and not tokens.is_token(secret):
            raise Unauthorized("token: this takes a token from POST /tokens, and never a key")
    keyring = access_of(request).keyring
    return keyring.recall(secret) or await run_in_threadpool(keyring.identify, secret)


async def while_authorized(request: HTTPConnection, work: Awaitable[T]) -> T:
    """Await `work`, but raise `Unauthorized` if the caller's key or token ends meanwhile."""
    working = asyncio.ensure_future(work)
    try:
        while True:
            await asyncio.wait([working], timeout=RECHECK_SECONDS)
            if working.done():
                break
            with suppress(DatabaseUnavailable):
                await identify(request)
        result = working.result()
        await identify(request)
        return result
    finally:
        working.cancel()


class _Bearer(SecurityBase):
    """The dependency that identifies the caller, and applies its tenant's and key's limits."""

    scheme_name = "key"
    model = HTTPBearer(
        description="A key from `reelq keys create`, which is required once any key exists. The "
        "routes of a single job also take a token from `POST /tokens`."
    )

    async def __call__(self, request: HTTPConnection) -> Identity:
        caller = await identify(request)
        slot_of(request).charge_to(caller.tenant.name)
        if caller.read_only:
            restrict(request)
        if caller.token:
            hide_webhook_urls(request)
        return caller


KeyOrToken = Annotated[Identity, Depends(_Bearer())]


async def _with_key(caller: KeyOrToken) -> Identity:
    if caller.token:
        raise Forbidden("This needs a key; a token can only submit, follow and cancel its own jobs")
    return caller


Caller = Annotated[Identity, Depends(_with_key)]


async def _job_reader(job_id: str, request: Request, caller: KeyOrToken) -> Identity:
    token = caller.token
    if token and token.job_id != job_id:
        job = await in_tenant_thread(
            request, views.find, request.app.state.service.db, job_id, caller.scope
        )
        if job.token_id != token.id:
            raise views.no_job(job_id)
    return caller


JobReader = Annotated[Identity, Depends(_job_reader)]
"""A key, or a token that is good for the job in the route's path."""


async def _admin(caller: Caller) -> Identity:
    if not caller.admin:
        raise Forbidden("This needs an admin key; `reelq keys create --admin` makes one")
    return caller


async def _service(request: HTTPConnection) -> JobService:
    service: JobService = request.app.state.service
    return service


async def _limit_pages(request: Request, caller: Caller) -> AsyncIterator[None]:
    async with slot_of(request).capacity.pages[caller.tenant.name]:
        yield


LARGE_PAGES = [Depends(_limit_pages)]
"""The `dependencies` of a list route. They limit the pages that a tenant has in memory."""
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=255,
        description="Repeating a call with this key returns the first call's job. "
        "The same key with another request gets a 409.",
    ),
]
Admin = Annotated[Identity, Depends(_admin)]
Service = Annotated[JobService, Depends(_service)]


def access_of(request: HTTPConnection) -> Access:
    access: Access = request.app.state.access
    return access


def tenant_filter(caller: Identity, asked: str | None) -> str | None:
    """Return the tenant that a list is limited to, given its `tenant` parameter. None is all."""
    if asked is not None and caller.scope not in (None, asked):
        raise Forbidden("tenant: only an admin key may look at another tenant")
    return caller.scope or asked
