"""What a read-only key may not do, and what neither it nor a token may see."""

import json
import re
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..jobs.errors import Forbidden

_FLAG = "reelq.hide_webhook_urls"
_HIDDEN = "(hidden)"
# An export holds retention off, and a read-only key may export.
_HOLD = re.compile(r"/batches/[^/]+/hold$")


def restrict(request: HTTPConnection) -> None:
    """Call this for each request that comes with a read-only key."""
    reads = request.scope.get("method") in ("GET", "HEAD")  # A websocket has none, and makes jobs.
    if not (reads or _HOLD.search(request.scope["path"])):
        raise Forbidden("This key is read-only; use one that was made without --read-only")
    hide_webhook_urls(request)


def hide_webhook_urls(request: HTTPConnection) -> None:
    request.scope[_FLAG] = True


def without_hidden_urls(scope: Scope, document: bytes) -> bytes:
    """The JSON as this request's caller may see it."""
    if _FLAG not in scope or not (b'"webhook_url"' in document or b'"next_attempt_at"' in document):
        return document
    answer = json.loads(document)
    for entry in answer.get("data", [answer]):
        _hide(entry)
    return json.dumps(answer, separators=(",", ":")).encode()


def _hide(entry: dict[str, Any]) -> None:
    """Hide the URL of a delivery, a job or a row's job, and leave the user's own data alone."""
    if "next_attempt_at" in entry:
        entry["url"] = _HIDDEN
    request = (entry.get("job") or entry).get("request")
    if request and request.get("webhook_url"):
        request["webhook_url"] = _HIDDEN


class HideWebhookUrls:
    """Middleware that hides webhook URLs from those callers, since a URL often holds a secret."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held: list[Message] = []

        async def send_without_urls(message: Message) -> None:
            if _FLAG in scope and _starts_document(message):
                return held.append(message)
            if held:
                message["body"] = without_hidden_urls(scope, message["body"])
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
