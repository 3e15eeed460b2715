"""Answers a supervisor's probes on a worker's `--health-port`. No answer needs the database."""

import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from ..spec.errors import CannotServe

Readiness = Callable[[], str]
"""A function that returns `ready`, or the worker's state if it is not ready."""


class _Server(ThreadingTCPServer):
    address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    allow_reuse_address = daemon_threads = True
    readiness: Readiness


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 5

    def do_GET(self) -> None:
        if self.path == "/health/live":
            self._answer(200, "alive")
        elif self.path in ("/health", "/health/ready"):
            state = self.server.readiness()
            self._answer(200 if state == "ready" else 503, state)
        else:
            self._answer(404, "not_found")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since a line for every probe would drown the log."""

    def _answer(self, status: int, state: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(json.dumps({"status": state}).encode())


@contextmanager
def answering_probes(port: int, readiness: Readiness) -> Iterator[None]:
    """Answer probes on that port until the block ends.

    It listens on every address, since a kubelet probes from outside the pod.
    """
    try:
        server = _Server(("", port), _Handler)
    except OSError as error:
        raise CannotServe(
            f"Cannot listen on port {port}: {error.strerror}; choose another with --health-port"
        ) from None
    server.readiness = readiness
    with server:
        threading.Thread(
            target=server.serve_forever, args=(0.1,), name="probes", daemon=True
        ).start()
        try:
            yield
        finally:
            server.shutdown()
