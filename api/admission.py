"""Middleware that counts every request against the capacity, and refuses those beyond it."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .capacity import ApiCapacity, Overloaded, RequestSlot
from .errors import error_response

_LARGE_ANSWER_BYTES = 64 << 10


class Admission:
    """Gives each request a `RequestSlot`, and releases it when the answer has been sent."""

    def __init__(self, app: ASGIApp, capacity: ApiCapacity) -> None:
        self._app, self._capacity = app, capacity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Probes are never refused, or a supervisor would take a busy server for a dead one.
        if scope["type"] == "lifespan" or scope["path"] in ("/health/live", "/health/ready"):
            return await self._app(scope, receive, send)
        slot = scope["slot"] = RequestSlot(self._capacity)
        try:
            slot.hold(self._capacity.requests, 1)
        except Overloaded as error:
            return await error_response(scope, error)(scope, receive, send)

        async def send_and_drain(message: Message) -> None:
            """Send a message, and wait for the client to read it if it is large.

            uvicorn waits for its buffer to drain before a send, so an empty last part is added.
            """
            if len(message.get("body", b"")) > _LARGE_ANSWER_BYTES and not message.get("more_body"):
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
            await send(message)

        try:
            await self._app(scope, receive, send_and_drain)
        finally:
            slot.release()
