"""Reading requests and writing answers, with no more work than each needs."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from typing import Annotated, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import ClientDisconnect

from ..spec.errors import ReelqError

T = TypeVar("T")

Name = Annotated[str, Field(max_length=128, pattern=r"^[^\x00]*$")]
"""A name or id in a query."""
BINARY = {"type": "string", "format": "binary"}
"""A file, in OpenAPI."""


class TooLarge(ReelqError):
    code = "request_too_large"


class PageQuery(BaseModel):
    """The base of a list's query. A misspelt filter is refused, or it would match everything."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    limit: int = Field(20, ge=1, le=1000)
    """The most entries in one answer."""
    cursor: str | None = None
    """The `next_cursor` of the page before."""


async def read_body(request: Request, limit: int) -> bytes:
    return b"".join([chunk async for chunk in stream_body(request, limit)])


async def stream_body(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    """The body, refused as soon as it is known to be over `limit` bytes."""
    declared, received = int(request.headers.get("content-length", 0)), 0
    if declared <= limit:
        async for chunk in request.stream():
            if (received := received + len(chunk)) > limit:
                break
            yield chunk
        else:
            return
    size = f"is {declared:,} bytes," if declared else "is"
    raise TooLarge(f"The body {size} over the limit of {limit:,} bytes; send less")


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, but cancel it and raise ClientDisconnect if the client hangs up first."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(hang_up())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        listening.cancel()


def json_response(model: BaseModel, status: int = 200) -> Response:
    """Skips FastAPI's second validation of a model that we have just built."""
    return Response(model.model_dump_json(), status, media_type="application/json")
