"""The routes that make, follow, fetch and remove videos."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from ...jobs.auth.keys import Identity
from ...jobs.errors import Conflict, NotFound, QueueFull
from ...jobs.queue import views
from ...jobs.service import JobService
from ...jobs.storage import uploads
from ...jobs.upkeep import retention
from ...spec.errors import InvalidRequest
from ...spec.filters import Name
from ...spec.job import ACTIONS, Job
from ...spec.request import parse_request
from ...spec.resolve import resolve
from ..capacity import in_tenant_thread
from ..dependencies import LARGE_PAGES, Caller, IdempotencyKey, Service
from ..errors import NoClip, documented
from ..forms import form_body, read_form
from ..wire import BINARY, Stalled, StoredFile, TooLarge
from .actions import VideoAction
from .calls import failure_of, open_clip, run_while_connected, translate
from .camera_major import open_camera_major
from .controls import CONTROL_FILE
from .fields import Translation, from_form
from .references import REFERENCE_FIELDS
from .video_object import Video, VideoDeleted, VideoList
from .views import VIEW_UPLOADS

router = APIRouter(prefix="/videos")

# OpenAPI shows only these common fields, though the form takes all of a request's.
_TEXT_FIELDS = (
    "prompt",
    "negative_prompt",
    "model",
    "size",
    "seconds",
    "num_frames",
    "fps",
    "seed",
    "num_inference_steps",
    "guidance_scale",
    "flow_shift",
    "generate_sound",
    "sound_duration",
    "image_reference",
    "video_reference",
    "extra_params",
    "control_type",
    "webhook_url",
)
_FORM = form_body(
    {name: {"type": "string"} for name in _TEXT_FIELDS}
    | dict.fromkeys(("input_reference", CONTROL_FILE), BINARY)
    | {VIEW_UPLOADS: {"type": "array", "items": BINARY}},
    "prompt",
)
_CLIP: dict[int | str, dict[str, Any]] = {
    200: {"description": "The clip", "content": {"video/mp4": {"schema": BINARY}}}
}


@router.post(
    "/sync",
    response_class=Response,
    responses=_CLIP | documented(Conflict, Stalled, TooLarge, QueueFull),
    openapi_extra=_FORM,
)
async def create_video_and_wait(
    http: Request, caller: Caller, service: Service, key: IdempotencyKey = None
) -> Response:
    """Generate a clip and return the MP4, however long that takes.

    Disconnecting cancels it, unless the call has an `Idempotency-Key`.
    """
    translation = await _translate_form(http, caller, service)
    (job,) = await run_while_connected(
        http, caller, service, [translation.request], translation.warnings, key
    )
    assert job.provenance
    video = await in_tenant_thread(http, _as_video, service, job)
    response = await run_in_threadpool(_clip_response, service, job, video)
    response.headers.update(
        {
            "X-Request-Id": job.id,
            "X-Model": quote(video.model, safe="/: "),
            "X-Inference-Time-S": f"{video.inference_time_s:.3f}",
            "X-Peak-Memory-MB": f"{video.peak_memory_mb:.3f}",
            "X-Stage-Durations": json.dumps(video.stage_durations),
            "X-Provenance": json.dumps(job.provenance.model_dump(exclude={"request"})),
        }
    )
    return response


@router.post("", responses=documented(Conflict, Stalled, TooLarge, QueueFull), openapi_extra=_FORM)
async def create_video(
    http: Request, caller: Caller, service: Service, key: IdempotencyKey = None
) -> Video:
    """Queue one clip, and answer at once."""
    translation = await _translate_form(http, caller, service)

    def submit() -> Video:
        job = service.submit(
            translation.request, caller.tenant, idempotency_key=key, warnings=translation.warnings
        )
        return _as_video(service, job)

    return await in_tenant_thread(http, submit)


@router.get("", dependencies=LARGE_PAGES)
def list_videos(
    caller: Caller,
    service: Service,
    after: Annotated[Name | None, Query(description="The previous page's `last_id`.")] = None,
    limit: Annotated[int, Query(ge=0, le=100)] = 100,
    order: Literal["desc", "asc"] = "desc",
) -> VideoList:
    """List your jobs, whichever route made them. Go on while `has_more` is true."""
    rows, more = views.following(
        service.db, caller.scope, after, limit, oldest_first=order == "asc"
    )
    videos = [_as_video(service, service.show(row, None)) for row in rows]
    first, last = (videos[0].id, videos[-1].id) if videos else (None, None)
    return VideoList(data=videos, first_id=first, last_id=last, has_more=more)


@router.get("/{job_id}", responses=documented(NotFound))
def get_video_job(job_id: str, caller: Caller, service: Service) -> Video:
    """Get a video's status. If its job has failed, the answer is a 200 with `error` set."""
    job = service.get(job_id, caller.scope)
    video = _as_video(service, job)
    if ACTIONS in job.artifacts and job.provenance:
        recipe = job.provenance.request["actions"]
        video.action = VideoAction.of(service.actions(job.id, None), recipe)
    return video


@router.get(
    "/{job_id}/content", response_class=Response, responses=_CLIP | documented(NotFound, NoClip)
)
def get_video_content(
    job_id: str, caller: Caller, service: Service, variant: Literal["video"] = "video"
) -> Response:
    """Download the clip. The answer is a 404 until the job has ended, and a 422 if it failed.

    With several cameras, it has their clips one after another.
    """
    job = service.get(job_id, caller.scope)
    if not job.finished:
        raise NotFound(f"Job {job_id} is {job.status}; ask again once it is completed")
    if failure := failure_of(job):
        raise NoClip(f"Job {job_id} has no clip. {failure.message}")
    if not job.output:
        raise NoClip(f"Job {job_id} has no clip, only {', '.join(job.artifacts)}")
    return _clip_response(service, job, _as_video(service, job))


@router.delete("/{job_id}", responses=documented(NotFound))
def delete_video(job_id: str, caller: Caller, service: Service) -> VideoDeleted:
    """Remove a job in any state, with its clip. A running one stops."""
    service.delete(job_id, caller.scope)
    return VideoDeleted(id=job_id)


async def _translate_form(http: Request, caller: Identity, service: JobService) -> Translation:
    async with read_form(
        http, service.settings.max_upload_bytes, REFERENCE_FIELDS, CONTROL_FILE, VIEW_UPLOADS
    ) as form:
        fields = await in_tenant_thread(http, from_form, form.multi_items())
        return await translate(http, caller, service, fields, image=False)


def _as_video(service: JobService, job: Job) -> Video:
    """Describe a job as a video. One that has not run yet is resolved for the pool's model."""
    model, recipe = "", {}
    if job.provenance:
        model, recipe = job.provenance.model, job.provenance.request
    else:
        with suppress(InvalidRequest):  # The pool's new model may not accept this request.
            _, card = service.router.route(None, job.pool)
            if card:
                model, request = card.name, parse_request(job.request)
                sources = uploads.sources_for(service.db, job.tenant, request)
                recipe = resolve(request, card, sources).model_dump()
    expires_at = retention.expires_at(service.db, job, service.settings.retention_days)
    return Video.of(job, model, recipe, expires_at)


def _clip_response(service: JobService, job: Job, video: Video) -> Response:
    assert job.output
    headers = {"Content-Disposition": f'attachment; filename="{video.file_name}"'}
    if job.views:
        joined = open_camera_major(service, job)
        headers["Content-Length"] = str(os.fstat(joined.fileno()).st_size)
        return StreamingResponse(_chunks(joined), 200, headers, video.media_type)
    file = service.artifact(job.id, None)
    if isinstance(file, Path):
        return StoredFile(file, headers=headers, media_type=video.media_type)
    headers["Content-Length"] = str(job.output.bytes)
    return StreamingResponse(_chunks(open_clip(service, job)), 200, headers, video.media_type)


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(1 << 20):
            yield chunk
