"""The route that makes images. Each image is a job of one frame."""

import base64
import io
import time
import zipfile
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.concurrency import run_in_threadpool

from ...jobs.errors import Conflict, QueueFull
from ...jobs.service import JobService
from ...media.png import converted
from ...spec.batch import seed_from
from ...spec.errors import InvalidRequest
from ...spec.job import Job
from ...spec.jsontext import load_json
from ...spec.request import MAX_BODY_BYTES, JobRequest, Prompt
from ..bodies import body_of, invalid_body, read_body
from ..capacity import in_tenant_thread
from ..dependencies import Caller, IdempotencyKey, Service
from ..errors import documented
from ..wire import Stalled, TooLarge, json_response
from .calls import open_clip, run_while_connected, stage_durations, translate
from .values import as_object

router = APIRouter()


class ImageOptions(BaseModel):
    """How many images to make and how to send them. All other fields are the request's."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    n: int = Field(1, ge=1, le=10)
    """The number of images. Their seeds count up from `seed`."""
    response_format: Literal["b64_json", "url", "file"] = "b64_json"
    """`file` answers with the image itself, or with a zip of several."""
    output_format: Literal["png", "jpeg", "jpg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    """The quality of a JPEG or WebP."""

    @property
    def format(self) -> str:
        return self.output_format.replace("jpg", "jpeg")


class _Body(ImageOptions):
    prompt: Prompt = Field(examples=["A robot arm above three wooden blocks"])


class Picture(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    job_id: str


class Pictures(BaseModel):
    created: int
    data: list[Picture]
    output_format: str
    size: str
    metrics: dict[str, Any]
    warnings: list[str]


@router.post(
    "/images/generations",
    response_model=Pictures,
    responses=documented(Conflict, Stalled, TooLarge, QueueFull),
    openapi_extra=body_of(_Body),
)
async def generate_images(
    http: Request, caller: Caller, service: Service, key: IdempotencyKey = None
) -> Response:
    """Generate images and return them, however long that takes.

    Disconnecting cancels them, unless the call has an `Idempotency-Key`.
    """
    raw = await read_body(http, MAX_BODY_BYTES)
    body = await in_tenant_thread(http, lambda: as_object("The body", load_json(raw)))
    fields = {name: value for name, value in body.items() if value is not None}
    options = _take_options(fields)
    translation = await translate(http, caller, service, fields, image=True)
    first = translation.request.with_seed()
    # A repeated call has to make the very same requests.
    if key and translation.request.seed is None:
        first = first.model_copy(update={"seed": seed_from(key)})
    requests = [_with_seed_offset(first, index) for index in range(options.n)]
    jobs = await run_while_connected(http, caller, service, requests, translation.warnings, key)
    response = await run_in_threadpool(_answer, service, jobs, options)
    response.headers["X-Request-Id"] = jobs[0].id
    return response


def _take_options(fields: dict[str, Any]) -> ImageOptions:
    own = {name: fields.pop(name) for name in ImageOptions.model_fields.keys() & fields}
    try:
        options = ImageOptions.model_validate(own)
    except ValidationError as error:
        raise invalid_body(error) from None
    if options.response_format == "url" and options.format != "png":
        raise InvalidRequest("output_format: a url leads to a PNG; ask for b64_json or file")
    return options


def _with_seed_offset(request: JobRequest, index: int) -> JobRequest:
    """Return the request with its seed increased, wrapping around as a signed 64-bit integer."""
    seed = ((request.seed or 0) + index + 2**63) % 2**64 - 2**63
    return request.model_copy(update={"seed": seed})


def _answer(service: JobService, jobs: list[Job], options: ImageOptions) -> Response:
    def content(job: Job) -> bytes:
        with open_clip(service, job) as file:
            return converted(file.read(), options.format, options.output_compression)

    def picture(job: Job) -> Picture:
        if options.response_format == "url" and job.output:
            return Picture(job_id=job.id, url=job.output.url)
        return Picture(job_id=job.id, b64_json=base64.b64encode(content(job)).decode())

    first = jobs[0]
    if options.response_format == "file":
        files = {f"{job.id}.{options.format}": content(job) for job in jobs}
        if len(files) > 1:
            return _attachment(f"{first.id}.zip", _zipped(files), "application/zip")
        name, image = files.popitem()
        return _attachment(name, image, f"image/{options.format}")
    assert first.output and first.provenance
    metrics = {
        "stage_durations": stage_durations(first),
        "peak_memory_mb": first.provenance.peak_memory_mb,
    }
    return json_response(
        Pictures(
            created=int(time.time()),
            data=[picture(job) for job in jobs],
            output_format=options.format,
            size=f"{first.output.width}x{first.output.height}",
            metrics=metrics,
            warnings=first.warnings,
        )
    )


def _attachment(name: str, content: bytes, media_type: str) -> Response:
    return Response(
        content, 200, {"Content-Disposition": f'attachment; filename="{name}"'}, media_type
    )


def _zipped(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()
