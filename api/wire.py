"""What the routes' parameters and answers have in common."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from fastapi import Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import ClientDisconnect

from ..spec.errors import ReelqError

T = TypeVar("T")

BINARY = {"type": "string", "format": "binary"}
"""The OpenAPI schema of a file."""


class TooLarge(ReelqError):
    """A body, form or file is over its size limit."""

    code = "request_too_large"


class Stalled(ReelqError):
    """A body stopped arriving, or arrived too slowly."""

    code = "request_timeout"


class StoredFile(FileResponse):
    """Sends a file from the storage folder in large pieces, since each is read in a thread."""

    chunk_size = 256 << 10


class PageQuery(BaseModel):
    """The parameters of every list. Unknown ones are refused, so a misspelt filter is noticed."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    limit: int = Field(20, ge=1, le=1000)
    """The most entries in one page. A page of large entries has fewer."""
    cursor: str | None = None
    """The `next_cursor` of the previous page."""


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, but cancel it and raise ClientDisconnect if the client hangs up first."""

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working = asyncio.ensure_future(work)
    listening = asyncio.ensure_future(wait_for_disconnect())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        listening.cancel()


def json_response(model: BaseModel, status: int = 200) -> Response:
    """Return a model as an answer, without the second validation that FastAPI would do."""
    return Response(model.model_dump_json(), status, media_type="application/json")
