"""Turns the body of `POST /jobs` into a job, with the files that its URLs lead to."""

import re
from functools import partial
from typing import Any, NamedTuple

from fastapi import Request

from ..jobs.auth import tokens
from ..jobs.auth.keys import Identity
from ..jobs.batches.estimate import estimate
from ..jobs.queue.intake import TokenCharge
from ..jobs.service import JobService
from ..spec.batch import EstimateRequest
from ..spec.errors import InvalidRequest
from ..spec.job import Job
from ..spec.jsontext import check_json, load_json
from ..spec.request import MAX_BODY_BYTES, JobRequest, parse_request
from ..spec.upload import NOT_UPLOADED, inputs_of, with_inputs
from .bodies import read_body, too_large
from .capacity import in_tenant_thread
from .dependencies import access_of
from .fetching import scheme_of
from .uploads import measure_old_videos, naming_field, store_url

_MAX_BYTES_WITH_FILES = 32 << 20
_DATA_URL = re.compile(rb'"data:[^"]*', re.IGNORECASE)


class _CheckedBody(NamedTuple):
    fields: Any
    """The body's JSON, as it was sent."""
    urls: dict[str, str]
    """The inputs that are given as URLs, by name."""
    request: JobRequest
    """The request, with a placeholder for each of those inputs."""


async def submit(http: Request, caller: Identity, service: JobService, key: str | None) -> Job:
    """Read and check the request, store the files at its URLs, and queue its job."""
    if caller.token:
        caller.token.require_submitting()
    body = await read_body(http, _MAX_BYTES_WITH_FILES, partial(_require_little_text, http))
    fields, urls, request = await in_tenant_thread(http, _check_body, http, caller, body)
    upload_ids = {}
    for name, url in urls.items():
        with naming_field(name):
            upload = await store_url(http, service, caller, url)
        upload_ids[name] = upload.id
    if upload_ids:
        request = await in_tenant_thread(http, parse_request, with_inputs(fields, upload_ids))
    await measure_old_videos(http, service, caller, request)
    return await in_tenant_thread(http, _queue, service, caller, request, key, str(http.base_url))


def _check_body(http: Request, caller: Identity, body: bytes) -> _CheckedBody:
    """Check the request before any file is fetched."""
    _require_little_text(http, body)
    fields = load_json(body)
    inputs = inputs_of(fields) if isinstance(fields, dict) else {}
    urls = {name: text for name, text in inputs.items() if scheme_of(text)}
    check_json(urls)
    placeholders = dict.fromkeys(urls, f"video_{NOT_UPLOADED}")
    request = parse_request(with_inputs(fields, placeholders) if urls else fields)
    if caller.token:
        tokens.check_request(request)
    if request.webhook_url:
        access_of(http).guard().check(request.webhook_url, "webhook_url")
    return _CheckedBody(fields, urls, request)


def _require_little_text(http: Request, body: bytes) -> None:
    """Refuse a long body unless `data:` URLs make it long. Other JSON takes far more memory."""
    if len(body) > MAX_BODY_BYTES:
        in_urls = sum(url.end() - url.start() for url in _DATA_URL.finditer(body))
        if len(body) - in_urls > MAX_BODY_BYTES:
            raise too_large(http, MAX_BODY_BYTES)


def _queue(
    service: JobService, caller: Identity, request: JobRequest, key: str | None, base_url: str
) -> Job:
    charge = None
    if caller.token:
        if caller.tenant.max_priority == "bulk":
            request = request.model_copy(update={"priority": "bulk"})
        charge = TokenCharge(caller.token.id, _cost(service, caller, request))
    return service.submit(
        request, caller.tenant, idempotency_key=key, base_url=base_url, charge=charge
    )


def _cost(service: JobService, caller: Identity, request: JobRequest) -> float:
    """Return the GPU seconds that a dry run would give for this request."""
    pool, card = service.router.route(request.model, request.pool)
    fields = request.model_dump(mode="json", exclude_unset=True)
    asked = EstimateRequest(requests=[fields])
    [cost] = estimate(service.db, caller.tenant.name, pool, card, asked).data
    if cost.error:
        raise InvalidRequest(cost.error.message)
    return cost.gpu_seconds
