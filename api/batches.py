"""The routes that submit, follow and control batches."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from ..jobs.auth.keys import Identity
from ..jobs.batches.service import BatchService
from ..jobs.errors import Conflict, NotFound, QueueFull
from ..spec.batch import (
    MAX_BYTES_A_CALL,
    Batch,
    BatchCost,
    BatchPage,
    Estimate,
    EstimateRequest,
    Flags,
    JobWarnings,
    NewBatch,
    NewRows,
    Retried,
    RowFilter,
    RowPage,
    RowsTaken,
)
from ..spec.filters import Name
from ..spec.job import Tenant
from ..spec.request import parse_fields
from ..spec.review import Clips, RejectionPage, Reviewed, Scores, Verb
from .bodies import body_of, read_model
from .capacity import in_tenant_thread
from .dependencies import LARGE_PAGES, Caller, Service, access_of, tenant_filter
from .errors import documented
from .wire import PageQuery, Stalled, TooLarge, json_response

router = APIRouter(prefix="/batches", tags=["Batches"])
_CONTROL_ERRORS = documented(NotFound, Conflict)


class OwnerQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    tenant: Name | None = None
    """With an admin key, the tenant whose batches are meant."""


class BatchQuery(PageQuery, OwnerQuery):
    pass


class RowQuery(RowFilter, BatchQuery):
    pass


class RetryQuery(OwnerQuery):
    reseed: bool = False
    """Also give blank and frozen rows another seed."""


class FlagsQuery(OwnerQuery):
    finished: bool = False
    """Give the flags of the last submission that was finished, if a later one was cut short."""


class HoldQuery(OwnerQuery):
    seconds: Annotated[float, Field(ge=0, le=600)] = 60
    """How long the hold lasts from now. 0 ends it."""
    holder: Name = ""
    """A name of your choice, so that your hold and another caller's do not end each other."""


async def _batches(service: Service) -> BatchService:
    return BatchService(service)


async def _owner_name(caller: Caller, query: Annotated[OwnerQuery, Query()]) -> str:
    return _owner(caller, query).name


Batches = Annotated[BatchService, Depends(_batches)]
Owner = Annotated[str, Depends(_owner_name)]


@router.post(
    "",
    status_code=201,
    response_model=Batch,
    responses={200: {"model": Batch, "description": "It existed"}}
    | documented(Conflict, Stalled, TooLarge),
    openapi_extra=body_of(NewBatch),
)
async def open_batch(http: Request, owner: Owner, batches: Batches, service: Service) -> Response:
    """Create a batch, or return the one that has this name. Add its rows next, then close it."""
    new = await read_model(http, NewBatch, MAX_BYTES_A_CALL)
    if new.flags:
        await in_tenant_thread(http, parse_fields, new.flags.defaults)
    url = new.webhook_url
    if url is not None:
        parse_fields({"webhook_url": url})
        await in_tenant_thread(http, lambda: access_of(http).guard().check(url, "webhook_url"))
    batch, created = await in_tenant_thread(http, batches.open, owner, new)
    response = json_response(batch, 201 if created else 200)
    response.headers["Location"] = service.links.public_path(f"/batches/{batch.name}")
    return response


@router.post(
    "/estimate", responses=documented(Stalled, TooLarge), openapi_extra=body_of(EstimateRequest)
)
async def estimate_cost(http: Request, owner: Owner, batches: Batches) -> Estimate:
    """Estimate each request's GPU seconds and bytes, or say why it cannot run. Queues nothing."""
    asked = await read_model(http, EstimateRequest, MAX_BYTES_A_CALL)
    return await in_tenant_thread(http, batches.estimate, owner, asked)


@router.get("")
def list_batches(
    caller: Caller, batches: Batches, query: Annotated[BatchQuery, Query()]
) -> BatchPage:
    """List your batches, newest first. An admin key lists those of all tenants."""
    return batches.list(tenant_filter(caller, query.tenant), query.limit, query.cursor)


@router.get("/{name}", responses=documented(NotFound))
def get_batch(name: str, owner: Owner, batches: Batches) -> Batch:
    """Show a batch's counts, rate, remaining time, and failures by cause."""
    return batches.get(owner, name)


@router.delete("/{name}", status_code=204, responses=_CONTROL_ERRORS)
async def delete_batch(name: str, http: Request, owner: Owner, batches: Batches) -> None:
    """Delete the batch with all of its jobs, clips and reviews. If cut short, call it again."""
    await in_tenant_thread(http, batches.delete, owner, name)


@router.get("/{name}/warnings", responses=documented(NotFound), dependencies=LARGE_PAGES)
def count_warnings(name: str, owner: Owner, batches: Batches) -> JobWarnings:
    """Count the warnings of the rows' jobs. A job has its warnings once it has started."""
    return batches.warnings(owner, name)


@router.get("/{name}/cost", responses=documented(NotFound), dependencies=LARGE_PAGES)
def get_cost(name: str, owner: Owner, batches: Batches) -> BatchCost:
    """Show the GPU time that the batch has taken, and estimate what its other rows will take."""
    return batches.cost(owner, name)


@router.get("/{name}/flags", responses=documented(NotFound))
def get_flags(
    name: str, caller: Caller, batches: Batches, query: Annotated[FlagsQuery, Query()]
) -> Flags | None:
    """Show the flags that the batch remembers, or null if it was never given any."""
    return batches.flags(_owner(caller, query).name, name, query.finished)


@router.post(
    "/{name}/rows",
    response_model_exclude_defaults=True,
    responses=_CONTROL_ERRORS | documented(Stalled, TooLarge, QueueFull),
    openapi_extra=body_of(NewRows),
)
async def add_rows(
    name: str,
    http: Request,
    caller: Caller,
    batches: Batches,
    query: Annotated[OwnerQuery, Query()],
) -> RowsTaken:
    """Queue the rows that are missing or changed. No clip that a row has had is rendered again.

    The call is safe to repeat. If one row is invalid, none is queued. A 429 means that the rows
    that fit under your limit are queued, and that you should send the same call again later.
    """
    owner = _owner(caller, query)
    new = await read_model(http, NewRows, MAX_BYTES_A_CALL)
    return await in_tenant_thread(http, batches.add_rows, owner, name, new)


@router.get(
    "/{name}/rows", response_model=RowPage, responses=documented(NotFound), dependencies=LARGE_PAGES
)
def list_rows(
    name: str, http: Request, caller: Caller, batches: Batches, query: Annotated[RowQuery, Query()]
) -> Response:
    """List the rows with their current jobs, in the order of submission unless `sort` is given."""
    owner = _owner(caller, query)
    page = batches.rows(owner.name, name, query, query.limit, query.cursor, str(http.base_url))
    return json_response(page)


@router.post("/{name}/close", responses=documented(NotFound))
def close_batch(name: str, owner: Owner, batches: Batches) -> Batch:
    """Say that all rows have been sent, so that the batch can complete."""
    return batches.close(owner, name)


@router.post("/{name}/pause", responses=_CONTROL_ERRORS)
def pause_batch(name: str, owner: Owner, batches: Batches) -> Batch:
    """Start no more of the batch's jobs until it is resumed. Running jobs finish."""
    return batches.set_paused(owner, name, True)


@router.post("/{name}/resume", responses=_CONTROL_ERRORS)
def resume_batch(name: str, owner: Owner, batches: Batches) -> Batch:
    """Let a paused batch run again."""
    return batches.set_paused(owner, name, False)


@router.post("/{name}/cancel", responses=_CONTROL_ERRORS)
def cancel_batch(name: str, owner: Owner, batches: Batches) -> Batch:
    """Cancel every row that has not ended, and close the batch. Finished clips stay."""
    return batches.cancel(owner, name)


@router.post("/{name}/retry", responses=_CONTROL_ERRORS | documented(QueueFull))
def retry_batch(
    name: str, caller: Caller, batches: Batches, query: Annotated[RetryQuery, Query()]
) -> Retried:
    """Give failed and cancelled rows new jobs. A cancelled batch runs again."""
    return batches.retry(_owner(caller, query), name, query.reseed)


@router.post("/{name}/hold", status_code=204, responses=documented(NotFound))
def hold_batch(
    name: str, caller: Caller, batches: Batches, query: Annotated[HoldQuery, Query()]
) -> None:
    """Keep retention from deleting the batch's clips while you download them. Repeat to renew."""
    batches.hold(_owner(caller, query).name, name, query.holder, query.seconds)


_REVIEW_ERRORS = _CONTROL_ERRORS | documented(Stalled, TooLarge)
_REVIEW_DESCRIPTIONS: dict[Verb, str] = {
    "reject": "Keep clips out of every export. They stay on the server.",
    "accept": "Accept clips, also after a rejection. Naming an earlier job undoes a reseeding.",
    "reseed": "Render rows again with another seed. Their earlier clips stay on the server.",
    "prune": "Take rows out of the batch. Sending them again brings their clips back.",
}


def _add_review_route(verb: Verb) -> None:
    @router.post(
        f"/{{name}}/{verb}",
        name=f"{verb}_clips",
        description=f"{_REVIEW_DESCRIPTIONS[verb]} If one is unknown, nothing is changed.",
        responses=_REVIEW_ERRORS | (documented(QueueFull) if verb == "reseed" else {}),
        openapi_extra=body_of(Clips),
    )
    async def review(
        name: str,
        http: Request,
        caller: Caller,
        batches: Batches,
        query: Annotated[OwnerQuery, Query()],
    ) -> Reviewed:
        owner = _owner(caller, query)
        clips = await read_model(http, Clips, MAX_BYTES_A_CALL)
        return await in_tenant_thread(http, batches.review, owner, name, verb, clips)


for _verb in _REVIEW_DESCRIPTIONS:
    _add_review_route(_verb)


@router.post("/{name}/scores", responses=_REVIEW_ERRORS, openapi_extra=body_of(Scores))
async def score_clips(name: str, http: Request, owner: Owner, batches: Batches) -> Reviewed:
    """Store a score with each clip, in place of any of that name."""
    scores = await read_model(http, Scores, MAX_BYTES_A_CALL)
    return await in_tenant_thread(http, batches.score, owner, name, scores)


@router.get("/{name}/rejections", responses=documented(NotFound))
def list_rejections(
    name: str, caller: Caller, batches: Batches, query: Annotated[BatchQuery, Query()]
) -> RejectionPage:
    """List every rejected clip, including those whose rows have been reseeded since."""
    return batches.rejections(_owner(caller, query).name, name, query.limit, query.cursor)


def _owner(caller: Identity, query: OwnerQuery) -> Tenant:
    """Return the caller's tenant, or the one that an admin names, without that one's limits."""
    name = tenant_filter(caller, query.tenant)
    if name is None or name == caller.tenant.name:
        return caller.tenant
    return Tenant(name)
