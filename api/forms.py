"""Form bodies, refused as soon as they are over their limit."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import parse_qsl

from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from ..spec.errors import InvalidRequest
from ..spec.request import MAX_BODY_BYTES
from .wire import read_body, stream_body

# Text is held in memory and files are not. This leaves room for a `data:` URL.
_MAX_TEXT_BYTES = 64 << 20
_MOST_FIELDS = 1000


@asynccontextmanager
async def read_form(request: Request, file_bytes: int) -> AsyncIterator[FormData]:
    """A multipart or urlencoded form. Its files are temporary, and go when the block ends."""
    limit = file_bytes + MAX_BODY_BYTES
    match request.headers.get("content-type", "").partition(";")[0].strip().lower():
        case "multipart/form-data":
            form = await _multipart(request, limit)
        case "application/x-www-form-urlencoded":
            body = await read_body(request, min(limit, _MAX_TEXT_BYTES))
            form = await run_in_threadpool(_urlencoded, body)
        case _:
            raise InvalidRequest(
                "This route takes a form, as curl sends with -F or --form-string. "
                "POST /jobs takes JSON"
            )
    try:
        yield form
    finally:
        await form.close()


def form_body(properties: dict[str, Any], required: str) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads a form by hand."""
    schema = {"type": "object", "properties": properties, "required": [required]}
    content = {"multipart/form-data": {"schema": schema}}
    return {"requestBody": {"required": True, "content": content}}


async def _multipart(request: Request, limit: int) -> FormData:
    parser = MultiPartParser(
        request.headers,
        stream_body(request, limit),
        max_files=8,
        max_fields=_MOST_FIELDS,
        max_part_size=_MAX_TEXT_BYTES,
    )
    try:
        return await parser.parse()
    except MultiPartException as error:
        raise InvalidRequest(f"The form cannot be read: {error.message}") from None


def _urlencoded(body: bytes) -> FormData:
    # Starlette's parser garbles UTF-8 that is not escaped, which is what `curl -d` sends.
    try:
        return FormData([*parse_qsl(body.decode(), errors="strict", max_num_fields=_MOST_FIELDS)])
    except UnicodeDecodeError:
        raise InvalidRequest("The form is not UTF-8; send UTF-8") from None
    except ValueError:
        raise InvalidRequest(f"The form has over {_MOST_FIELDS} fields; send fewer") from None
