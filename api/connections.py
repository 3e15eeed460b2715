"""Limits the connections that have no request in progress, which no middleware can see.

uvicorn has no setting for this, so its protocol is subclassed. It never closes a connection that
has sent nothing, its `limit_concurrency` refuses the newest caller, and with httptools it takes
headers of any length.
"""

import asyncio
from typing import Any

import h11

from ..spec.job import Failure
from .errors import ErrorBody

# uvicorn's own choice may be a third parser, whose protocol has other methods than these two.
BASE_PROTOCOL: Any
try:
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

    BASE_PROTOCOL = HttpToolsProtocol
except ImportError:
    from uvicorn.protocols.http.h11_impl import H11Protocol

    BASE_PROTOCOL = H11Protocol

MAX_HEAD_BYTES = 64 << 10

_TOO_MANY_CONNECTIONS = Failure(
    code="overloaded", message="This server has too many connections; try again"
)
_HEAD_TOO_LONG = Failure(
    code="request_too_large", message=f"The URL and headers are over {MAX_HEAD_BYTES:,} bytes"
)


def limited_protocol(max_connections: int) -> type[asyncio.Protocol]:
    """Return a protocol that closes the longest idle connection once there are too many.

    Closing the newest would let a caller lock everyone out by connecting and sending nothing.
    """
    idle: dict[Any, None] = {}  # Its keys are the idle connections, the longest idle first.

    class Protocol(BASE_PROTOCOL):  # type: ignore[misc]
        _head_bytes: int | None = 0
        """How much has arrived of the request's URL and headers. None once they are complete."""

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            idle[self] = None
            if len(self.connections) > max_connections:
                longest_idle = next(iter(idle))
                longest_idle._refuse("503 Service Unavailable", _TOO_MANY_CONNECTIONS)

        def connection_lost(self, exc: Exception | None) -> None:
            idle.pop(self, None)
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self._head_bytes is not None:
                self._head_bytes += len(data)
            super().data_received(data)
            if self._head_bytes is not None and self._head_bytes > MAX_HEAD_BYTES:
                self._refuse("431 Request Header Fields Too Large", _HEAD_TOO_LONG)

        def on_headers_complete(self) -> None:
            idle.pop(self, None)
            self._head_bytes = None
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._head_bytes = 0
            super().on_message_complete()

        def handle_events(self) -> None:
            """Do for h11 what the two methods above do for httptools."""
            super().handle_events()
            if self.conn.our_state is h11.SEND_RESPONSE:
                idle.pop(self, None)
            if self.conn.their_state is not h11.IDLE:
                self._head_bytes = None
            elif self._head_bytes is None:
                self._head_bytes = 0

        def on_response_complete(self) -> None:
            if not (getattr(self, "pipeline", None) or self.transport.is_closing()):
                idle[self] = None
            super().on_response_complete()

        def _refuse(self, status: str, failure: Failure) -> None:
            idle.pop(self, None)
            # A client that has had its answer expects no other, and reconnects by itself.
            expects_answer = self.cycle is None or self._head_bytes
            if expects_answer and not self.transport.is_closing():
                body = ErrorBody(error=failure).model_dump_json()
                self.transport.write(
                    f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nConnection: close\r\n"
                    f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
                )
            self.transport.close()

    return Protocol
