"""What the `/v1` routes share: translating a request, and running it while its caller waits."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, cast

from fastapi import Request
from starlette.requests import HTTPConnection

from ...jobs.auth.keys import Identity
from ...jobs.errors import DatabaseBroken, DatabaseUnavailable, NotFound, Unavailable
from ...jobs.queue import transitions
from ...jobs.service import JobService
from ...jobs.storage import uploads
from ...spec.card import ModelCard
from ...spec.controls import input_name
from ...spec.errors import InvalidRequest
from ...spec.job import VIDEO, Failure, Job
from ...spec.presets import DEFAULT_MODEL, PUBLISHED_MODELS, SIM_BIMANUAL
from ...spec.request import JobRequest
from ..capacity import in_tenant_thread, slot_of
from ..dependencies import access_of, while_authorized
from ..errors import AwaitedJobFailed
from ..uploads import measure_old_videos
from ..wire import while_connected
from .controls import CONTROL_FILE
from .fields import Translation
from .references import MediaReference, reference_to, take_reference
from .values import Fields, as_list
from .views import VIEW_UPLOADS

_CANCELLED = Failure(code="cancelled", message="The job was cancelled")


async def translate(
    http: Request, caller: Identity, service: JobService, fields: Fields, *, image: bool
) -> Translation:
    """Turn a call's fields into a request, and store the files that it starts from."""
    control_file = fields.pop(CONTROL_FILE, None)
    view_files = as_list(fields.pop(VIEW_UPLOADS, []))

    def read() -> tuple[MediaReference | None, Translation, ModelCard]:
        reference = take_reference(fields)
        translation = Translation(
            fields,
            image=image,
            has_control_file=control_file is not None,
            view_files=len(view_files),
            card_of=partial(_named_card, service),
        )
        if url := translation.request.webhook_url:
            access_of(http).guard().check(url, "webhook_url")
        return reference, translation, _card(service, translation.request)

    reference, translation, card = await in_tenant_thread(http, read)
    if reference:
        upload = await reference.upload(http, service, caller)
        await in_tenant_thread(http, translation.add_input, upload)
    for hint, source in translation.control_sources.items():
        if source is None:
            control = reference_to(CONTROL_FILE, control_file)
        else:
            control = MediaReference(hint, source)
        upload = await control.upload(http, service, caller)
        await in_tenant_thread(http, translation.add_file, input_name(hint), upload)
    for name, given in translation.view_sources.items():
        file = reference_to(name, view_files[given] if isinstance(given, int) else given)
        upload = await file.upload(http, service, caller)
        await in_tenant_thread(http, translation.add_file, name, upload)
    request = translation.request
    await measure_old_videos(http, service, caller, request)
    sources = await in_tenant_thread(
        http, uploads.sources_for, service.db, caller.tenant.name, request
    )
    await in_tenant_thread(http, translation.complete, card, sources)
    return translation


def _card(service: JobService, request: JobRequest) -> ModelCard:
    """Return the card of the request's pool, or the default model's if the pool has none yet."""
    _, card = service.router.route(request.model, request.pool)
    return card or PUBLISHED_MODELS[DEFAULT_MODEL]


def _named_card(service: JobService, fields: Fields) -> ModelCard | None:
    """Return the card of the pool that unchecked fields name. Bad names are refused later."""
    model, pool = fields.get("model"), fields.get("pool")
    if isinstance(model, str | None) and isinstance(pool, str | None):
        with suppress(InvalidRequest):
            _, card = service.router.route(model, pool)
            if card is None and "action_space" in fields:
                return PUBLISHED_MODELS[SIM_BIMANUAL]
            return card
    return None


async def run_while_connected(
    http: Request,
    caller: Identity,
    service: JobService,
    requests: Sequence[JobRequest],
    warnings: Sequence[str],
    key: str | None,
) -> list[Job]:
    """Run the jobs of an HTTP call, as `run_jobs` does, until its client disconnects."""
    watch = partial(while_connected, http)
    return await run_jobs(http, caller, service, requests, watch, key, warnings=warnings)


async def run_jobs(
    http: HTTPConnection,
    caller: Identity,
    service: JobService,
    requests: Sequence[JobRequest],
    watch: Callable[[Awaitable[None]], Awaitable[None]],
    key: str | None = None,
    **options: Any,
) -> list[Job]:
    """Submit the jobs, and return them once all have succeeded.

    On any error they are cancelled, unless the caller can come back for them with the same `key`.
    `watch` awaits its argument, and raises if the caller hangs up. `options` are for `submit`.
    """
    ids: list[str] = []

    def submit() -> None:
        for index, request in enumerate(requests):
            job_key = f"{key}\n{index}" if key and index > 0 else key
            job = service.submit(
                request, caller.tenant, idempotency_key=job_key, while_awaited=not key, **options
            )
            ids.append(job.id)

    def results() -> list[Job]:
        return [service.get(job_id, None, base_url=str(http.base_url)) for job_id in ids]

    slot_of(http).start_waiting()
    try:
        await in_tenant_thread(http, submit)
        await watch(while_authorized(http, service.attend(ids, requests[0].is_observation)))
        jobs = await in_tenant_thread(http, results)
        for job in jobs:
            if not job.finished:
                fate = (
                    f"repeat this call to get job {job.id}"
                    if key
                    else f"job {job.id} was cancelled"
                )
                raise Unavailable(f"The server is stopping, so {fate}")
            if failure := failure_of(job):
                raise AwaitedJobFailed(job.id, failure)
        return jobs
    except BaseException:
        if not key:
            await asyncio.shield(asyncio.to_thread(_cancel, service, ids))
        raise


def _cancel(service: JobService, ids: Sequence[str]) -> None:
    with suppress(DatabaseUnavailable, DatabaseBroken):  # Upkeep cancels them later.
        for job_id in ids:
            transitions.cancel(service.db, job_id, transitions.HUNG_UP)


def failure_of(job: Job) -> Failure | None:
    """Return why a job has no result. These routes count a cancelled job as failed."""
    return _CANCELLED if job.status == "cancelled" else job.error


def open_clip(service: JobService, job: Job, artifact: str = VIDEO) -> BinaryIO:
    """Copy the clip to a temporary file. We cannot redirect, as `curl -o` would not follow."""
    file = cast(BinaryIO, tempfile.TemporaryFile())  # noqa: SIM115, as the caller closes it
    if not service.store.get(service.find_artifact(job.id, None, artifact)["key"], file):
        raise NotFound(f"The clip of job {job.id} is no longer in the storage")
    file.seek(0)
    return file


def stage_durations(job: Job) -> dict[str, float]:
    return job.timings.model_dump(exclude={"total"}, exclude_none=True)
