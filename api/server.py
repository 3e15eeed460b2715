"""Serves the API from a thread, so that the main thread can handle signals and the exit status."""

import errno
import socket
import threading
import time

import uvicorn
from fastapi import FastAPI

from ..spec.errors import CannotServe
from .connections import MAX_HEAD_BYTES, limited_protocol
from .openpi.messages import MAX_MESSAGE_BYTES

_SHUTDOWN_SECONDS = 3
_UNREAD_ANSWER_SECONDS = 60
# A load balancer reuses a connection for 60 s, and answers 502 if we close it at that moment.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    """Take the port now, so that a clash is reported before a model has loaded."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise CannotServe(f"Port {port} is in use; choose another with --port") from None
        raise CannotServe(f"Cannot listen on {host}:{port}: {error}") from None
    # Connections inherit these options. asyncio sets TCP_NODELAY only on its own listeners.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped reading.
        milliseconds = _UNREAD_ANSWER_SECONDS * 1000
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def url_of(listener: socket.socket) -> str:
    """Return the URL at which this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer:
    """A uvicorn server that runs an app in a thread of its own."""

    def __init__(self, app: FastAPI, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            http=limited_protocol(app.state.capacity.connections),
            h11_max_incomplete_event_size=2 * MAX_HEAD_BYTES,  # Our own limit must come first.
            ws="websockets-sansio",
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            lifespan="on",
            log_config=None,
            # uvicorn would announce a complete startup while the model is still loading.
            log_level="warning",
            access_log=False,  # The URLs of signed links are secrets.
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="http", daemon=True
        )

    def start(self) -> None:
        """Start the server, and return once it takes requests."""
        self._thread.start()
        while not self._server.started:
            self.require_running()
            time.sleep(0.005)

    def require_running(self) -> None:
        if not self._thread.is_alive():
            raise CannotServe("The HTTP server has stopped; the log above says why")

    def close(self) -> None:
        self._server.should_exit = True
        if self._thread.is_alive():
            self._thread.join(2 * _SHUTDOWN_SECONDS)
