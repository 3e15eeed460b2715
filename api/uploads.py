"""The routes that receive and return jobs' images and videos, and rows' attachments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, TypeVar

import anyio
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import UploadFile

from ..jobs.auth import tokens
from ..jobs.auth.keys import Identity
from ..jobs.errors import Forbidden, NotFound
from ..jobs.service import JobService
from ..jobs.storage import uploads
from ..media.inputs import BadInput, Probe, probe
from ..spec.errors import InvalidRequest
from ..spec.request import JobRequest
from ..spec.upload import Source, Upload, UploadedFile
from .capacity import in_tenant_thread, slot_of
from .dependencies import Caller, KeyOrToken, Service
from .errors import documented
from .fetching import LimitedWriter, decode_data_url, fetch, scheme_of
from .forms import form_body, read_form, temporary_file
from .wire import BINARY, Stalled, StoredFile, TooLarge, json_response

T = TypeVar("T")

router = APIRouter(tags=["Uploads"])

AS_ATTACHMENT = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
"""The headers that keep a browser from opening a user's file as a page of this site."""
_URL = {"type": "string", "description": "Instead of `file`: an http(s) URL to fetch it from."}
_FILE: dict[int | str, dict[str, Any]] = {
    200: {"description": "The file", "content": {"application/octet-stream": {"schema": BINARY}}},
    307: {"description": "`Location` is a presigned URL of the file"},
}


@router.post(
    "/uploads",
    response_model=Upload,
    responses=documented(Stalled, TooLarge),
    openapi_extra=form_body({"file": BINARY, "url": _URL}),
)
async def upload_file(http: Request, caller: KeyOrToken, service: Service) -> Response:
    """Store an image or video for a request's `input`. The same file always gets the same id."""
    if caller.token:
        caller.token.require_submitting()
    async with read_form(http, service.settings.max_upload_bytes) as form:
        match form.getlist("file"), form.getlist("url"):
            case [UploadFile() as sent], []:
                store = partial(store_upload, service, caller, sent.file)
                return json_response(await in_decoder_thread(http, store))
            case [], [str(url)] if scheme_of(url) in ("http", "https"):
                return json_response(await store_url(http, service, caller, url))
    raise InvalidRequest(
        "file: send one file in this field, as in curl -F file=@start.jpg, or else one http(s) URL "
        "in the field url"
    )


@router.post(
    "/attachments",
    response_model=UploadedFile,
    responses=documented(Stalled, TooLarge),
    openapi_extra=form_body({"file": BINARY}),
)
async def upload_attachment(http: Request, caller: Caller, service: Service) -> Response:
    """Store any file for a row's `attachments`. The same file always gets the same id."""

    def store(file: BinaryIO) -> UploadedFile:
        return uploads.add_attachment(service.db, service.store, _content(service, caller, file))

    async with read_form(http, service.settings.max_upload_bytes) as form:
        match form.getlist("file"):
            case [UploadFile() as sent]:
                return json_response(await in_tenant_thread(http, store, sent.file))
    raise InvalidRequest("file: send one file in this field, as in curl -F file=@boxes.json")


@router.get("/uploads/{upload_id}", response_class=Response, responses=_FILE | documented(NotFound))
def download_upload(upload_id: str, caller: Caller, service: Service) -> Response:
    """Download one of your uploads or attachments, as it was sent. The answer may be a redirect."""
    file = service.upload(upload_id, caller.scope)
    if isinstance(file, str):
        return RedirectResponse(file, headers={"Cache-Control": "no-store"})
    named = {"Content-Disposition": f'attachment; filename="{upload_id}"'}
    return StoredFile(file, media_type="application/octet-stream", headers=AS_ATTACHMENT | named)


async def store_url(http: Request, service: JobService, caller: Identity, url: str) -> Upload:
    """Store the file behind an http(s) or `data:` URL."""
    is_data = scheme_of(url) == "data"
    if caller.token and not is_data:
        raise Forbidden("A token cannot have a URL fetched; upload the file, or send a data: URL")
    with temporary_file() as file:
        writer = LimitedWriter(file, service.settings.max_upload_bytes)
        if not is_data:
            await fetch(url, http, writer)

        def store() -> Upload:
            if is_data:
                decode_data_url(url.encode(), writer)
            file.flush()
            return store_upload(service, caller, file)

        return await in_decoder_thread(http, store)


@contextmanager
def naming_field(field: str) -> Iterator[None]:
    """Start the message of a file's refusal with the field that named the file."""
    try:
        yield
    except (InvalidRequest, TooLarge) as error:
        cause = error.message.removeprefix("input: ").removeprefix(f"{field}: ")
        raise type(error)(f"{field}: {cause}") from None


async def in_decoder_thread(http: Request, work: Callable[[], T]) -> T:
    """Do `work` in a thread once a decoder is free. One tenant can never have all of them."""
    slot = slot_of(http)
    async with slot.capacity.uploads[slot.tenant]:
        return await anyio.to_thread.run_sync(work, limiter=slot.capacity.decoders)


async def measure_old_videos(
    http: Request, service: JobService, caller: Identity, request: JobRequest
) -> None:
    """Measure the request's videos again, if an earlier release stored less about them."""

    def measure(upload_id: str) -> None:
        with temporary_file() as file:
            uploads.fetch(service.store, upload_id, uploads.locate(service.db, upload_id)[0], file)
            file.flush()
            found = probe(file)
        uploads.record_measures(service.db, upload_id, _source_of(found))

    if not (request.continues_video or request.controls or request.views):
        return
    sources = await in_tenant_thread(
        http, uploads.sources_for, service.db, caller.tenant.name, request
    )
    for name, source in sources.items():
        if source.pixels is None and request.inputs[name].startswith("video_"):
            await in_decoder_thread(http, partial(measure, request.inputs[name]))


def store_upload(service: JobService, caller: Identity, file: BinaryIO) -> Upload:
    """Check that the file decodes, and store it, unless the tenant has it already."""
    content = _content(service, caller, file)
    if not content.bytes:
        raise BadInput("The file is empty")
    if known := uploads.find(service.db, service.store, content):
        return known
    if caller.token:
        tokens.spend_on_upload(service.db, caller.token.id)
    found = probe(file)
    return uploads.add(service.db, service.store, content, found.kind, _source_of(found))


def _content(service: JobService, caller: Identity, file: BinaryIO) -> uploads.Content:
    content = uploads.Content.of(caller.tenant.name, file)
    limit = service.settings.max_upload_bytes
    if content.bytes > limit:
        raise TooLarge(f"The file is over the limit of {limit:,} bytes; send a smaller one")
    return content


def _source_of(found: Probe) -> Source:
    return Source(found.width, found.height, found.num_frames, found.fps, found.pixels)
