"""Reads request bodies within their limits, and writes answers."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Annotated, Any, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

from ..spec.errors import ReelqError
from ..spec.jsontext import load_json
from ..spec.request import MAX_BODY_BYTES
from .capacity import in_turn, slot_of

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

STALL_SECONDS = 30
_MIN_BYTES_PER_SECOND = 1000

Name = Annotated[str, Field(max_length=128, pattern=r"^[^\x00]*$")]
"""The type of a name or id in a query string."""
BINARY = {"type": "string", "format": "binary"}
"""The OpenAPI schema of a file."""


class TooLarge(ReelqError):
    code = "request_too_large"


class Stalled(ReelqError):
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


async def read_body(
    request: Request, limit: int, check_start: Callable[[bytes], None] | None = None
) -> bytes:
    """`check_start` may refuse a long body early, once it is longer than a plain request."""
    slot, chunks, size, memory = slot_of(request), [], 0, 0
    async for chunk in stream_body(request, limit):
        chunks.append(chunk)
        if check_start and size <= MAX_BODY_BYTES < size + len(chunk):
            await in_turn(request, check_start, b"".join(chunks))
        size += len(chunk)
        slot.hold(slot.capacity.memory, memory := memory + memory_for(chunk))
    return b"".join(chunks)


async def read_model(request: Request, model: type[Model], limit: int) -> Model:
    body = await read_body(request, limit)
    try:
        return await in_turn(request, model.model_validate_json, body)
    except ValidationError as error:
        await in_turn(request, load_json, body)  # It explains broken JSON better.
        problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise RequestValidationError(problems) from None


def body_of(model: type[BaseModel]) -> dict[str, Any]:
    """The OpenAPI entry of a body that `read_model` reads, which FastAPI therefore does not see."""
    schema = model.model_json_schema()
    parts = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        """A reference to one of `parts` would not resolve inside OpenAPI's document."""
        if isinstance(node, dict) and "$ref" in node:
            return inline(parts[node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict):
            return {key: inline(value) for key, value in node.items()}
        return list(map(inline, node)) if isinstance(node, list) else node

    content = {"application/json": {"schema": inline(schema)}}
    return {"requestBody": {"required": True, "content": content}}


def memory_for(text: bytes) -> int:
    """Estimate the bytes that this text takes as parsed JSON. Each array or object adds to it."""
    return len(text) + 50 * (text.count(b"[") + text.count(b"{"))


async def stream_body(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    """The body in chunks. It is refused as soon as it stalls or is known to be over `limit`."""
    declared, received = int(request.headers.get("content-length", 0)), 0
    chunks, patience = request.stream(), float(STALL_SECONDS)
    while max(declared, received) <= limit:
        started = time.monotonic()
        try:
            async with asyncio.timeout(patience):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise Stalled(
                f"The body stopped coming after {received:,} bytes, or came at under "
                f"{_MIN_BYTES_PER_SECOND:,} bytes a second; send it again"
            ) from None
        if chunk is None:
            return
        # Waiting uses patience up and bytes earn it back, so a trickle runs out of it too.
        patience += len(chunk) / _MIN_BYTES_PER_SECOND - (time.monotonic() - started)
        patience, received = min(patience, STALL_SECONDS), received + len(chunk)
        if chunk and received <= limit:
            yield chunk
    raise too_large(request, limit)


def too_large(request: Request, limit: int) -> TooLarge:
    declared = int(request.headers.get("content-length", 0))
    size = f"is {declared:,} bytes," if declared else "is"
    return TooLarge(f"The body {size} over the limit of {limit:,} bytes; send less")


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
    """A model as an answer, without the second validation that FastAPI would give it."""
    return Response(model.model_dump_json(), status, media_type="application/json")
