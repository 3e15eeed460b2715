"""Taking in the images and videos that jobs start from."""

from typing import BinaryIO

import anyio
from fastapi import APIRouter, Request, Response
from starlette.datastructures import UploadFile

from ..jobs.service import JobService
from ..jobs.storage import uploads
from ..media.inputs import BadInput, probe
from ..spec.errors import InvalidRequest
from ..spec.upload import Upload
from .dependencies import Caller, Service
from .errors import documented
from .forms import form_body, read_form
from .wire import BINARY, TooLarge, json_response

router = APIRouter(tags=["Uploads"])

# Each probe is a process that may take gigabytes.
_PROBES = anyio.CapacityLimiter(4)


@router.post(
    "/uploads",
    response_model=Upload,
    responses=documented(TooLarge),
    openapi_extra=form_body({"file": BINARY}, required="file"),
)
async def upload_file(http: Request, caller: Caller, service: Service) -> Response:
    """Store an image or video for a request's `input`. The same file always gets the same id."""
    async with read_form(http, service.settings.max_upload_bytes) as form:
        files = form.getlist("file")
        if len(files) != 1 or not isinstance(files[0], UploadFile):
            raise InvalidRequest("file: send one file in this field, as in curl -F file=@start.jpg")
        return json_response(await take_in(service, caller.tenant.name, files[0].file))


async def take_in(service: JobService, tenant: str, file: BinaryIO) -> Upload:
    return await anyio.to_thread.run_sync(_take_in, service, tenant, file, limiter=_PROBES)


def _take_in(service: JobService, tenant: str, file: BinaryIO) -> Upload:
    content, limit = uploads.Content.of(tenant, file), service.settings.max_upload_bytes
    if content.bytes > limit:
        raise TooLarge(f"The file is over the limit of {limit:,} bytes; send a smaller one")
    if not content.bytes:
        raise BadInput("The file is empty")
    if known := uploads.find(service.db, service.store, content):
        return known
    found = probe(file)
    return uploads.add(service.db, service.store, content, found.kind, found.width, found.height)
