"""Submitting, following and steering batches."""

from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.concurrency import run_in_threadpool

from ..jobs.auth.keys import Identity
from ..jobs.batches.service import BatchService
from ..jobs.errors import Conflict, NotFound, QueueFull
from ..spec.batch import (
    MAX_BYTES_A_CALL,
    Batch,
    BatchPage,
    Estimate,
    EstimateRequest,
    NewBatch,
    NewRows,
    Outcome,
    Retried,
    RowPage,
    RowsTaken,
)
from ..spec.job import Tenant
from ..spec.jsontext import load_json
from ..spec.request import parse_fields
from .dependencies import Caller, Service, access_of, tenant_filter
from .errors import documented
from .wire import Name, PageQuery, TooLarge, json_response, read_body

Body = TypeVar("Body", bound=BaseModel)

router = APIRouter(prefix="/batches", tags=["Batches"])
_STEERING = documented(NotFound, Conflict)


class OwnerQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    tenant: Name | None = None
    """For an admin key: whose batches."""


class BatchQuery(PageQuery, OwnerQuery):
    pass


class RowQuery(BatchQuery):
    status: list[Outcome] = []
    """Only rows that have ended in one of these ways. May repeat."""


class RetryQuery(OwnerQuery):
    reseed: bool = False
    """Also give blank and frozen rows another seed."""


async def _batches(service: Service) -> BatchService:
    return BatchService(service)


async def _named_owner(caller: Caller, query: Annotated[OwnerQuery, Query()]) -> str:
    return _owner(caller, query).name


Batches = Annotated[BatchService, Depends(_batches)]
Owner = Annotated[str, Depends(_named_owner)]


def _body_of(model: type[BaseModel]) -> dict[str, Any]:
    """Describes a body that is read by hand, so that its size is checked first."""
    content = {"application/json": {"schema": model.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


@router.post(
    "",
    status_code=201,
    response_model=Batch,
    responses={200: {"model": Batch, "description": "It exists"}} | documented(Conflict, TooLarge),
    openapi_extra=_body_of(NewBatch),
)
async def open_batch(http: Request, caller: Caller, batches: Batches) -> Response:
    """Make a batch, or find the one of that name. Then add its rows, and close it."""
    new = await _read(http, NewBatch)
    if (url := new.webhook_url) is not None:
        parse_fields({"webhook_url": url})
        await run_in_threadpool(lambda: access_of(http).guard().check(url, "webhook_url"))
    batch, made = await run_in_threadpool(batches.open, caller.tenant.name, new)
    response = json_response(batch, 201 if made else 200)
    response.headers["Location"] = f"/batches/{batch.name}"
    return response


@router.post("/estimate", responses=documented(TooLarge), openapi_extra=_body_of(EstimateRequest))
async def estimate_cost(http: Request, caller: Caller, batches: Batches) -> Estimate:
    """GPU seconds and bytes for each request, or why it cannot run. Queues nothing."""
    asked = await _read(http, EstimateRequest)
    return await run_in_threadpool(batches.estimate, caller.tenant.name, asked)


@router.get("")
def list_batches(
    caller: Caller, batches: Batches, query: Annotated[BatchQuery, Query()]
) -> BatchPage:
    """Your batches, newest first; with an admin key, everyone's."""
    return batches.list(tenant_filter(caller, query.tenant), query.limit, query.cursor)


@router.get("/{name}", responses=documented(NotFound))
def get_batch(name: str, owner: Owner, batches: Batches) -> Batch:
    """Counts, rate, expected time, and failures by cause."""
    return batches.get(owner, name)


@router.post(
    "/{name}/rows",
    responses=_STEERING | documented(TooLarge, QueueFull),
    openapi_extra=_body_of(NewRows),
)
async def add_rows(name: str, http: Request, caller: Caller, batches: Batches) -> RowsTaken:
    """Queue the rows that are missing or changed. A changed row supersedes its old job.

    Safe to repeat. One bad row refuses them all. A 429 comes once as many as fit are queued.
    """
    return await run_in_threadpool(
        batches.add_rows, caller.tenant, name, await _read(http, NewRows)
    )


@router.get("/{name}/rows", response_model=RowPage, responses=documented(NotFound))
def list_rows(
    name: str, http: Request, caller: Caller, batches: Batches, query: Annotated[RowQuery, Query()]
) -> Response:
    """Rows in the order of submission, each with its job."""
    page = query.status, query.limit, query.cursor
    return json_response(batches.rows(_owner(caller, query).name, name, *page, str(http.base_url)))


@router.post("/{name}/close", responses=documented(NotFound))
def close_batch(name: str, owner: Owner, batches: Batches) -> Batch:
    """Say that all rows have been sent, so that the batch can complete."""
    return batches.close(owner, name)


@router.post("/{name}/pause", responses=_STEERING)
def pause_batch(name: str, owner: Owner, batches: Batches) -> Batch:
    """Start none of its jobs for now. Those that run go on to their end."""
    return batches.set_paused(owner, name, True)


@router.post("/{name}/resume", responses=_STEERING)
def resume_batch(name: str, owner: Owner, batches: Batches) -> Batch:
    """End a pause."""
    return batches.set_paused(owner, name, False)


@router.post("/{name}/cancel", responses=_STEERING)
def cancel_batch(name: str, owner: Owner, batches: Batches) -> Batch:
    """Cancel every row that has not ended, and close the batch. Finished clips stay."""
    return batches.cancel(owner, name)


@router.post("/{name}/retry", responses=_STEERING | documented(QueueFull))
def retry_batch(
    name: str, caller: Caller, batches: Batches, query: Annotated[RetryQuery, Query()]
) -> Retried:
    """Give failed and cancelled rows new jobs. This also takes up a cancelled batch again."""
    return batches.retry(_owner(caller, query), name, query.reseed)


def _owner(caller: Identity, query: OwnerQuery) -> Tenant:
    """The caller, or the tenant that an admin names, whose limits do not bind the admin."""
    name = tenant_filter(caller, query.tenant)
    return caller.tenant if name is None or name == caller.tenant.name else Tenant(name)


async def _read(http: Request, model: type[Body]) -> Body:
    body = await read_body(http, MAX_BYTES_A_CALL)
    try:
        return await run_in_threadpool(model.model_validate_json, body)
    except ValidationError as error:
        await run_in_threadpool(load_json, body)  # Says better what is wrong with broken JSON.
        problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise RequestValidationError(problems) from None
