"""FastAPI dependencies of the routes. A route that takes `Caller` or `Admin` needs a key."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request
from fastapi.openapi.models import HTTPBearer
from fastapi.security.base import SecurityBase
from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection

from ..jobs.auth.keys import Identity
from ..jobs.errors import Forbidden
from ..jobs.service import JobService
from .access import Access
from .capacity import slot_of
from .read_only import restrict


async def identify(request: HTTPConnection) -> Identity:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    # `Api-Key` is what OpenPI's client sends.
    secret = secret.strip() if scheme.lower() in ("bearer", "api-key") else ""
    keyring = access_of(request).keyring
    return keyring.recall(secret) or await run_in_threadpool(keyring.identify, secret)


class _Bearer(SecurityBase):
    scheme_name = "key"
    model = HTTPBearer(description="A key from `reelq keys create`. Required once any key exists.")

    async def __call__(self, request: HTTPConnection) -> Identity:
        caller = await identify(request)
        slot_of(request).charge_to(caller.tenant.name)
        if caller.read_only:
            restrict(request)
        return caller


Caller = Annotated[Identity, Depends(_Bearer())]


async def _admin(caller: Caller) -> Identity:
    if not caller.admin:
        raise Forbidden("This needs an admin key; `reelq keys create --admin` makes one")
    return caller


async def _service(request: HTTPConnection) -> JobService:
    service: JobService = request.app.state.service
    return service


async def _page_turn(request: Request, caller: Caller) -> AsyncIterator[None]:
    async with slot_of(request).capacity.pages[caller.tenant.name]:
        yield


LARGE_PAGES = [Depends(_page_turn)]
"""The `dependencies` of a list route. They bound the pages that a tenant has in memory."""
Admin = Annotated[Identity, Depends(_admin)]
Service = Annotated[JobService, Depends(_service)]


def access_of(request: HTTPConnection) -> Access:
    access: Access = request.app.state.access
    return access


def tenant_filter(caller: Identity, asked: str | None) -> str | None:
    """The tenant that a list is limited to, given its `tenant` parameter. None means all."""
    if asked is not None and caller.scope not in (None, asked):
        raise Forbidden("tenant: only an admin key may look at another tenant")
    return caller.scope or asked
