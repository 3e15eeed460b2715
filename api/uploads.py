"""The routes that receive and return the images and videos that jobs start from."""

from collections.abc import Callable
from typing import Any, BinaryIO

import anyio
from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, RedirectResponse
from starlette.datastructures import UploadFile

from ..jobs.auth.keys import Identity
from ..jobs.errors import NotFound
from ..jobs.service import JobService
from ..jobs.storage import uploads
from ..media.inputs import BadInput, probe
from ..spec.errors import InvalidRequest
from ..spec.upload import Source, Upload
from .capacity import slot_of
from .dependencies import Caller, Service
from .errors import documented
from .fetching import Copy, fetch
from .forms import form_body, read_form, temporary_file
from .wire import BINARY, Stalled, TooLarge, json_response

router = APIRouter(tags=["Uploads"])


AS_ATTACHMENT = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
"""Keeps a browser from opening a user's file as a page of this site."""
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
async def upload_file(http: Request, caller: Caller, service: Service) -> Response:
    """Store an image or video for a request's `input`. The same file always gets the same id."""

    async def store(file: BinaryIO) -> Response:
        return json_response(await in_decoding_turn(http, lambda: take_in(service, caller, file)))

    async with read_form(http, service.settings.max_upload_bytes) as form:
        match form.getlist("file"), form.getlist("url"):
            case [UploadFile() as sent], []:
                return await store(sent.file)
            case [], [str(url)] if url.lower().startswith(("http://", "https://")):
                with temporary_file() as file:
                    await fetch(url, http, Copy(file, service.settings.max_upload_bytes))
                    return await store(file)
    raise InvalidRequest(
        "file: send one file in this field, as in curl -F file=@start.jpg, or else one http(s) URL "
        "in the field url"
    )


@router.get("/uploads/{upload_id}", response_class=Response, responses=_FILE | documented(NotFound))
def download_upload(upload_id: str, caller: Caller, service: Service) -> Response:
    """Download one of your uploads, as it was sent. The answer may be a redirect."""
    file = service.upload(upload_id, caller.scope)
    if isinstance(file, str):
        return RedirectResponse(file, headers={"Cache-Control": "no-store"})
    named = {"Content-Disposition": f'attachment; filename="{upload_id}"'}
    return FileResponse(file, media_type="application/octet-stream", headers=AS_ATTACHMENT | named)


async def in_decoding_turn(http: Request, work: Callable[[], Upload]) -> Upload:
    """Do `work` in a thread once a decoder is free. One tenant can never have all of them."""
    slot = slot_of(http)
    async with slot.capacity.uploads[slot.tenant]:
        return await anyio.to_thread.run_sync(work, limiter=slot.capacity.decoders)


def take_in(service: JobService, caller: Identity, file: BinaryIO) -> Upload:
    """Check that the file decodes, and store it, unless the tenant has it already."""
    content, limit = uploads.Content.of(caller.tenant.name, file), service.settings.max_upload_bytes
    if content.bytes > limit:
        raise TooLarge(f"The file is over the limit of {limit:,} bytes; send a smaller one")
    if not content.bytes:
        raise BadInput("The file is empty")
    if known := uploads.find(service.db, service.store, content):
        return known
    found = probe(file)
    source = Source(found.width, found.height, found.num_frames, found.fps)
    return uploads.add(service.db, service.store, content, found.kind, source)
