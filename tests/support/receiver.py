"""A small HTTP server on loopback that records what it is sent, and answers as it is told."""

import contextlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .service import until


@dataclass
class Received:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def reply(status=200, body=b"", **headers):
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    head = [f"HTTP/1.1 {status} -", f"Content-Length: {len(body)}", "Connection: close", *lines]
    return "\r\n".join([*head, "", ""]).encode() + body


def whole_body(handler):
    """None if the sender broke off, since a real server hands no such request to its app."""
    length = int(handler.headers.get("Content-Length", 0))
    body = handler.rfile.read(length)
    return body if len(body) == length else None


class Receiver(ThreadingHTTPServer):
    """`answer(received)` returns the bytes to send; it may block until `closing` is set."""

    request_queue_size = 512

    def __init__(self, answer=lambda received: reply()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.received = []
        self.closing = threading.Event()
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def wait_for(self, count):
        until(lambda: len(self.received) >= count, f"{count} requests at the receiver")
        return self.received[count - 1]

    def hang(self, received):
        self.closing.wait()
        return b""

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        if (body := whole_body(self)) is None:
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        received = Received(self.command, self.path, headers, body)
        self.server.received.append(received)
        with contextlib.suppress(OSError):
            self.wfile.write(self.server.answer(received))

    do_GET = do_POST = do_DELETE = respond
