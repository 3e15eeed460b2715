"""Reads request bodies within limits on their size, speed and memory.

A body that FastAPI parses is read before the caller's key is checked, with no timeout, and on the
event loop. Its `max_body_size` refuses in plain text, without our error code. So routes read their
bodies here, and describe them to OpenAPI with `body_of`.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from ..spec.jsontext import load_json
from ..spec.request import MAX_BODY_BYTES
from .capacity import in_tenant_thread, slot_of
from .wire import Stalled, TooLarge

Model = TypeVar("Model", bound=BaseModel)

STALL_SECONDS = 30
_MIN_BYTES_PER_SECOND = 1000


async def read_body(
    request: Request, limit: int, check_start: Callable[[bytes], None] | None = None
) -> bytes:
    """Read the whole body, and count it against the memory budget.

    `check_start` is called once, when the body passes `MAX_BODY_BYTES`, and may refuse it early.
    """
    slot = slot_of(request)
    chunks = []
    size = memory = 0
    async for chunk in stream_body(request, limit):
        chunks.append(chunk)
        if check_start and size <= MAX_BODY_BYTES < size + len(chunk):
            await in_tenant_thread(request, check_start, b"".join(chunks))
        size += len(chunk)
        memory += memory_for(chunk)
        slot.hold(slot.capacity.memory, memory)
    return b"".join(chunks)


async def read_model(request: Request, model: type[Model], limit: int) -> Model:
    """Read a JSON body, and validate it in a thread."""
    body = await read_body(request, limit)
    try:
        return await in_tenant_thread(request, model.model_validate_json, body)
    except ValidationError as error:
        # This raises a clearer error for broken JSON.
        await in_tenant_thread(request, load_json, body)
        raise invalid_body(error) from None


def invalid_body(error: ValidationError) -> RequestValidationError:
    """Return the error that FastAPI would have raised, had it validated the body."""
    problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]
    return RequestValidationError(problems)


def body_of(model: type[BaseModel]) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that reads this model as its body."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        """Replace references by their definitions, which OpenAPI's document would not have."""
        if isinstance(node, dict) and "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict):
            return {key: inline(value) for key, value in node.items()}
        if isinstance(node, list):
            return [inline(item) for item in node]
        return node

    content = {"application/json": {"schema": inline(schema)}}
    return {"requestBody": {"required": True, "content": content}}


def memory_for(text: bytes) -> int:
    """Estimate the bytes that this text takes as parsed JSON. Each array or object adds to it."""
    return len(text) + 50 * (text.count(b"[") + text.count(b"{"))


async def stream_body(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    """Yield the body in chunks, and refuse it as soon as it stalls or is over `limit`."""
    if declared_length(request) > limit:
        raise too_large(request, limit)
    chunks = request.stream()
    received = 0
    timeout = float(STALL_SECONDS)
    while True:
        started = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise Stalled(
                f"The body stopped coming after {received:,} bytes, or came at under "
                f"{_MIN_BYTES_PER_SECOND:,} bytes a second; send it again"
            ) from None
        if chunk is None:
            return
        # Enforce a minimum upload rate: each 1,000 bytes extend the timeout by a second.
        waited = time.monotonic() - started
        timeout = min(timeout - waited + len(chunk) / _MIN_BYTES_PER_SECOND, STALL_SECONDS)
        received += len(chunk)
        if received > limit:
            raise too_large(request, limit)
        if chunk:
            yield chunk


def declared_length(request: Request) -> int:
    """Return the request's Content-Length, or 0 if it has none."""
    return int(request.headers.get("content-length", 0))


def too_large(request: Request, limit: int) -> TooLarge:
    """Return the error for a body that is over `limit` bytes."""
    declared = declared_length(request)
    size = f"is {declared:,} bytes," if declared else "is"
    return TooLarge(f"The body {size} over the limit of {limit:,} bytes; send less")
