"""The route that receives the images and videos that jobs start from."""

from collections.abc import Callable
from typing import BinaryIO

import anyio
from fastapi import APIRouter, Request, Response
from starlette.datastructures import UploadFile

from ..jobs.auth.keys import Identity
from ..jobs.service import JobService
from ..jobs.storage import uploads
from ..media.inputs import BadInput, probe
from ..spec.errors import InvalidRequest
from ..spec.upload import Source, Upload
from .capacity import slot_of
from .dependencies import Caller, Service
from .errors import documented
from .forms import form_body, read_form
from .wire import BINARY, Stalled, TooLarge, json_response

router = APIRouter(tags=["Uploads"])


@router.post(
    "/uploads",
    response_model=Upload,
    responses=documented(Stalled, TooLarge),
    openapi_extra=form_body({"file": BINARY}, required="file"),
)
async def upload_file(http: Request, caller: Caller, service: Service) -> Response:
    """Store an image or video for a request's `input`. The same file always gets the same id."""
    async with read_form(http, service.settings.max_upload_bytes) as form:
        files = form.getlist("file")
        if len(files) != 1 or not isinstance(files[0], UploadFile):
            raise InvalidRequest("file: send one file in this field, as in curl -F file=@start.jpg")
        file = files[0].file
        return json_response(await in_decoding_turn(http, lambda: take_in(service, caller, file)))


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
