"""Limits on connections that have no request in progress, which no middleware can see."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from ..spec.job import Failure
from .errors import ErrorBody

MAX_HEAD_BYTES = 64 << 10

_CROWDED = Failure(code="overloaded", message="This server has too many connections; try again")
_LONG_HEAD = Failure(
    code="request_too_large", message=f"The URL and headers are over {MAX_HEAD_BYTES:,} bytes"
)


def limited_protocol(most_connections: int) -> type[asyncio.Protocol]:
    """uvicorn's protocol, which beyond that many connections closes the one that is longest idle.

    Closing the newest would let a caller lock everyone out by connecting and sending nothing.
    """
    idle: dict[Any, None] = {}  # An ordered set of the connections below.
    base: Any = AutoHTTPProtocol  # It parses with httptools, or with h11 where that is missing.

    class Protocol(base):  # type: ignore[misc]
        _head_bytes: int | None = 0
        """How much has arrived of the request's URL and headers. None once they are complete."""

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            idle[self] = None
            if len(self.connections) > most_connections:
                next(iter(idle))._refuse("503 Service Unavailable", _CROWDED)

        def connection_lost(self, exc: Exception | None) -> None:
            idle.pop(self, None)
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self._head_bytes is not None:
                self._head_bytes += len(data)
            super().data_received(data)
            if (self._head_bytes or 0) > MAX_HEAD_BYTES:
                self._refuse("431 Request Header Fields Too Large", _LONG_HEAD)

        def on_headers_complete(self) -> None:
            idle.pop(self, None)
            self._head_bytes = None
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._head_bytes = 0
            super().on_message_complete()

        def handle_events(self) -> None:
            """With h11, uvicorn calls this in place of the two methods above."""
            super().handle_events()
            if self.conn.our_state is h11.SEND_RESPONSE:
                idle.pop(self, None)
            in_head = self.conn.their_state is h11.IDLE
            self._head_bytes = (self._head_bytes or 0) if in_head else None

        def on_response_complete(self) -> None:
            if not (getattr(self, "pipeline", None) or self.transport.is_closing()):
                idle[self] = None
            super().on_response_complete()

        def _refuse(self, status: str, failure: Failure) -> None:
            idle.pop(self, None)
            # A client that has had its answer expects no other, and reconnects by itself.
            if not self.transport.is_closing() and (self.cycle is None or self._head_bytes):
                body = ErrorBody(error=failure).model_dump_json()
                self.transport.write(
                    f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nConnection: close\r\n"
                    f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
                )
            self.transport.close()

    return Protocol
