"""Reads request bodies within their limits."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from ..spec.jsontext import load_json
from ..spec.request import MAX_BODY_BYTES
from .capacity import in_turn, slot_of
from .wire import Stalled, TooLarge

Model = TypeVar("Model", bound=BaseModel)

STALL_SECONDS = 30
_MIN_BYTES_PER_SECOND = 1000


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
