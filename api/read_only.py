"""What a read-only key may not do or see."""

import re

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..jobs.errors import Forbidden

_FLAG = "reelq.read_only"
_TEXT = rb'"(?:[^"\\]|\\.)*"'
_IN_REQUESTS = re.compile(rb'("webhook_url":)' + _TEXT)
_IN_DELIVERIES = re.compile(rb'("url":)' + _TEXT)


def restrict(request: HTTPConnection) -> None:
    """Call this for each request that comes with a read-only key."""
    if request.scope.get("method") not in ("GET", "HEAD"):  # A websocket has none, and makes jobs.
        raise Forbidden("This key is read-only; use one that was made without --read-only")
    request.scope[_FLAG] = True


class HideWebhookUrls:
    """Middleware that hides webhook URLs from read-only keys, since a URL often holds a token."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held: list[Message] = []

        async def send_without_urls(message: Message) -> None:
            if _FLAG in scope and _starts_document(message):
                return held.append(message)
            if held:
                pattern = _IN_DELIVERIES if "/webhooks/" in scope["path"] else _IN_REQUESTS
                message["body"] = pattern.sub(rb'\1"(hidden)"', message["body"])
                MutableHeaders(scope=held[0])["content-length"] = str(len(message["body"]))
                await send(held.pop())
            await send(message)

        await self._app(scope, receive, send_without_urls)


def _starts_document(message: Message) -> bool:
    """Whether JSON of our own follows, which comes in one piece. A job's file has an ETag."""
    if message["type"] != "http.response.start":
        return False
    headers = MutableHeaders(scope=message)
    return headers.get("content-type") == "application/json" and "etag" not in headers
