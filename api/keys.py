"""The routes for keys, browser tokens, and tenants' limits and usage."""

from fastapi import APIRouter, Depends, Request, Response

from ..jobs.auth import keys, tokens
from ..jobs.errors import Forbidden, NotFound
from ..jobs.queue import views
from ..jobs.stats import budgets
from ..spec.filters import Name
from ..spec.job import Tenant
from ..spec.keys import CreatedKey, Key, Keys, Limits, NewKey, Revocation, TenantUsage
from ..spec.tokens import NewToken, Token
from .bodies import body_of, read_model
from .capacity import in_tenant_thread
from .dependencies import Admin, Caller, Service, tenant_filter
from .errors import documented
from .wire import Stalled, TooLarge

_MAX_BODY_BYTES = 16 << 10
_BODY_ERRORS = documented(NotFound, Stalled, TooLarge)


async def _keyed_admin(admin: Admin) -> None:
    """Refuse on a keyless server, where anyone could make a key and lock the owner out."""
    if admin is keys.ANYONE:
        raise Forbidden(
            "This server has no keys, so it does not manage them over HTTP. Make the first on the "
            "server with `reelq keys create --admin --data-dir DIR`, or set REELQ_ADMIN_KEY"
        )


router = APIRouter(tags=["Keys"])
_admin_router = APIRouter(prefix="/admin", dependencies=[Depends(_keyed_admin)])


@router.get("/usage", responses=documented(NotFound))
def get_usage(caller: Caller, service: Service, tenant: Name | None = None) -> TenantUsage:
    """Get your tenant's GPU hours this month, and its limits. An admin key may name a tenant."""
    name = tenant_filter(caller, tenant)
    if name is None or name == caller.tenant.name:
        owner = caller.tenant
    else:
        owner = keys.find_tenant(service.db, name)
    with service.db.connect() as connection:
        return budgets.usage_of(connection, owner)


@_admin_router.get("/keys")
def list_keys(service: Service) -> Keys:
    """List all keys with their tenants' limits. No secret is stored, so none is shown."""
    return Keys(data=keys.describe(service.db))


@_admin_router.post("/keys", status_code=201, responses=_BODY_ERRORS, openapi_extra=body_of(NewKey))
async def create_key(http: Request, service: Service, response: Response) -> CreatedKey:
    """Make a key, and its tenant if that is new. Only this answer holds the secret."""
    response.headers["Cache-Control"] = "no-store"
    new = await read_model(http, NewKey, _MAX_BODY_BYTES)
    return await in_tenant_thread(http, keys.issue, service.db, new)


@_admin_router.post("/keys/revoke", responses=_BODY_ERRORS, openapi_extra=body_of(Revocation))
async def revoke_key(http: Request, service: Service) -> Key:
    """Revoke a key permanently. It is named in the body, which keeps a secret out of logs."""
    revocation = await read_model(http, Revocation, _MAX_BODY_BYTES)
    return await in_tenant_thread(http, keys.revoke, service.db, revocation.key)


@_admin_router.patch("/tenants/{name}", responses=_BODY_ERRORS, openapi_extra=body_of(Limits))
async def change_limits(name: str, http: Request, service: Service) -> Tenant:
    """Change the limits that the body names, and keep the others."""
    limits = await read_model(http, Limits, _MAX_BODY_BYTES)
    return await in_tenant_thread(http, keys.set_limits, service.db, name, limits)


router.include_router(_admin_router)


@router.post(
    "/tokens",
    status_code=201,
    responses=_BODY_ERRORS,
    openapi_extra=body_of(NewToken),
)
async def create_token(
    http: Request, caller: Caller, service: Service, response: Response
) -> Token:
    """Make a short-lived token to hand to a browser. Only this answer holds the secret."""
    response.headers["Cache-Control"] = "no-store"
    new = await read_model(http, NewToken, _MAX_BODY_BYTES)

    def issue() -> Token:
        tenant = caller.tenant.name
        if new.job_id is not None:
            tenant = views.find(service.db, new.job_id, caller.scope).tenant
        return tokens.issue(service.db, new, tenant, caller.key_id)

    return await in_tenant_thread(http, issue)
