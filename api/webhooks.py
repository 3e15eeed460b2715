"""The routes for a tenant's webhook secret and delivery log."""

from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from pydantic import BaseModel

from ..jobs.errors import Forbidden, NotFound
from ..jobs.webhooks import outbox, signing
from ..spec.filters import Name
from ..spec.webhook import BatchEvent, Delivery, DeliveryPage, DeliveryStatus, JobEvent
from .dependencies import LARGE_PAGES, Caller, Service, tenant_filter
from .errors import documented
from .wire import PageQuery

router = APIRouter(prefix="/webhooks", tags=["Webhooks"])
events = APIRouter()
"""This router serves nothing. It describes our webhooks in the OpenAPI document."""


class Secret(BaseModel):
    secret: str


class DeliveryQuery(PageQuery):
    job_id: Name | None = None
    batch: Name | None = None
    """List only the `batch.completed` webhooks of the batch with this name."""
    status: DeliveryStatus | None = None
    tenant: Name | None = None
    """With an admin key, list only this tenant's deliveries. The default is all tenants."""


@router.get("/secret")
def get_secret(caller: Caller, service: Service, response: Response) -> Secret:
    """Get the secret that signs your tenant's webhooks."""
    if caller.read_only:
        raise Forbidden("This key is read-only, so it may read no secret")
    response.headers["Cache-Control"] = "no-store"
    return Secret(secret=signing.current_secret(service.db, caller.tenant.name))


@router.post("/secret/rotate")
def rotate_secret(caller: Caller, service: Service) -> Secret:
    """Make a new secret. For 24 hours, webhooks are signed with both the new and the old one."""
    return Secret(secret=signing.rotate_secret(service.db, caller.tenant.name))


@router.get("/deliveries", dependencies=LARGE_PAGES)
def list_deliveries(
    caller: Caller, service: Service, query: Annotated[DeliveryQuery, Query()]
) -> DeliveryPage:
    """List your webhooks and their attempts, newest first."""
    tenant = tenant_filter(caller, query.tenant)
    return outbox.page(service.db, tenant=tenant, **query.model_dump(exclude={"tenant"}))


@router.get("/deliveries/{delivery_id}", responses=documented(NotFound))
def get_delivery(delivery_id: str, caller: Caller, service: Service) -> Delivery:
    """Get one webhook, by the id in its `webhook-id` header."""
    return outbox.find(service.db, delivery_id, caller.scope)


@router.post("/deliveries/{delivery_id}/replay", status_code=202, responses=documented(NotFound))
def replay_delivery(delivery_id: str, caller: Caller, service: Service) -> Delivery:
    """Send a webhook again now, whatever its status, with the same id and a fresh link."""
    return outbox.replay(service.db, delivery_id, caller.scope)


@events.post("ended", response_class=Response, responses={"4XX": {"description": "Retried"}})
def job_or_batch_ended(
    event: JobEvent | BatchEvent,
    webhook_id: Annotated[str, Header()],
    webhook_timestamp: Annotated[int, Header()],
    webhook_signature: Annotated[str, Header()],
) -> None:
    """reelq posts this to a `webhook_url`, signed as the Standard Webhooks specification says.

    Answer with a 2xx status within 15 seconds, or it is sent again later.
    """
