"""Stands before the test's S3 server, to make it down, slow or full for one site alone."""

import contextlib
import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .receiver import whole_body

_FULL = b"<Error><Code>InsufficientStorage</Code><Message>No space left</Message></Error>"


class StoreRelay(ThreadingHTTPServer):
    """`fault` is None, "down", "slow", "full" or "hung". Give a site `AWS_ENDPOINT_URL=url`."""

    def __init__(self, seaweed):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = seaweed.port
        self.fault = None
        self.uploads_met = 0
        """Uploads that have met a fault."""
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed in the middle of requests."""

    def __exit__(self, *exc_info):
        self.fault = None
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        relay, fault = self.server, self.server.fault
        body = whole_body(self)
        relay.uploads_met += bool(fault and self.command == "PUT")
        if fault == "down" or body is None:
            self.close_connection = True
            return
        if fault == "full" and self.command == "PUT":
            return self.answer(507, [("Content-Length", len(_FULL))], _FULL)
        time.sleep(1.5 if fault == "slow" else 0)
        while relay.fault == "hung" and self.command == "PUT":
            time.sleep(0.02)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", relay.upstream)) as store:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            store.request(self.command, self.path, body, headers)
            answer = store.getresponse()
            body = answer.read()
        headers = [each for each in answer.getheaders() if each[0] != "Transfer-Encoding"]
        if not answer.getheader("Content-Length"):
            headers.append(("Content-Length", len(body)))
        self.answer(answer.status, headers, body)

    do_GET = do_HEAD = do_PUT = do_DELETE = relay

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
