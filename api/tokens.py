"""The route that makes tokens for browsers."""

from fastapi import APIRouter, Request, Response

from ..jobs.auth import tokens
from ..jobs.errors import NotFound
from ..jobs.queue import views
from ..spec.tokens import NewToken, Token
from .capacity import in_turn
from .dependencies import Caller, Service
from .errors import documented
from .wire import Stalled, TooLarge, body_of, read_model

router = APIRouter(tags=["Keys"])

_MAX_BODY_BYTES = 16 << 10


@router.post(
    "/tokens",
    status_code=201,
    responses=documented(NotFound, Stalled, TooLarge),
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

    return await in_turn(http, issue)
