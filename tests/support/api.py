"""The API inside the test's own process, for tests that need no worker."""

import asyncio
import contextlib
import os
import socket
from http.client import HTTPResponse
from unittest import mock

import httpx
from fastapi.testclient import TestClient

from reelq.api.app import create_app
from reelq.api.server import HttpServer, listen, url_of
from reelq.jobs.service import JobService
from reelq.jobs.settings import Settings

from .service import PATIENCE


@contextlib.contextmanager
def service_of(site):
    site.migrate()
    with mock.patch.dict(os.environ, site.env, clear=True):
        service = JobService(Settings())
    with contextlib.closing(service):
        service.prepare()
        yield service


def http_to(service, key=None, **options):
    """Return a client of a new app. The app's lifespan does not run, so it sends no webhook."""
    app = create_app(service, **options)
    return TestClient(app, base_url="http://127.0.0.1:8000", headers=bearer(key) if key else {})


class _HurriedAsyncio:
    """asyncio with short sleeps. uvicorn's own would add 0.2 s to the end of every test."""

    def __getattr__(self, name):
        return getattr(asyncio, name)

    def sleep(self, seconds):
        return asyncio.sleep(seconds / 5)


@contextlib.contextmanager
def listening(service, **options):
    """Yield the URL of a new app on a real socket, served by a thread of this process."""
    app = create_app(service, **options)
    with (
        mock.patch("uvicorn.server.asyncio", _HurriedAsyncio()),
        listen("127.0.0.1", 0) as listener,
        contextlib.closing(HttpServer(app, listener)) as server,
    ):
        server.start()
        yield url_of(listener)


@contextlib.contextmanager
def serving(service, **options):
    """Yield a client of a new app that is `listening`."""
    with listening(service, **options) as url:
        # The URL is plain HTTP, and loading the certificates would take 50 ms.
        with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=PATIENCE) as http:
            yield http
        service.waiters.dismiss()


def send_by_hand(http, request, *headers, body=b""):
    """Send a request such as "GET /jobs", whose body may be incomplete, and return its socket."""
    connection = socket.create_connection((http.base_url.host, http.base_url.port), PATIENCE)
    head = "\r\n".join([f"{request} HTTP/1.1", "Host: localhost", *headers, "", ""])
    connection.sendall(head.encode() + body)
    return connection


def answer_on(connection):
    """Read the answer from a socket, and close it."""
    with connection, HTTPResponse(connection) as answer:
        answer.begin()
        return httpx.Response(answer.status, headers=answer.getheaders(), content=answer.read())


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def refusal(answer, status, code=None):
    """Assert that the answer is this error, and return its message."""
    assert answer.status_code == status, answer.text
    assert answer.json().keys() == {"error"}
    assert answer.json()["error"].keys() == {"code", "message"}
    assert code in (None, answer.json()["error"]["code"])
    return answer.json()["error"]["message"]
