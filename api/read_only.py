"""What a read-only key may not do, and what neither it nor a token may see."""

import json
import re
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..jobs.errors import Forbidden

_HIDE_URLS = "reelq.hide_webhook_urls"
_HIDDEN = "(hidden)"
# A read-only key may export, and an export puts a hold on its batch.
_HOLD = re.compile(r"/batches/[^/]+/hold$")


def restrict(request: HTTPConnection) -> None:
    """Refuse a read-only key's request if it would change anything, and hide webhook URLs."""
    reads = request.scope.get("method") in ("GET", "HEAD")  # A websocket has none, and makes jobs.
    if not (reads or _HOLD.search(request.scope["path"])):
        raise Forbidden("This key is read-only; use one that was made without --read-only")
    hide_webhook_urls(request)


def hide_webhook_urls(request: HTTPConnection) -> None:
    """Mark the request, so that its answer shows no webhook URL."""
    request.scope[_HIDE_URLS] = True


def without_hidden_urls(scope: Scope, document: bytes) -> bytes:
    """Return the JSON as this request's caller may see it."""
    if _HIDE_URLS not in scope:
        return document
    if b'"webhook_url"' not in document and b'"next_attempt_at"' not in document:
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
    """Middleware that hides webhook URLs in marked requests' answers, as they may hold secrets."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start: Message | None = None

        async def send_without_urls(message: Message) -> None:
            nonlocal start
            if _HIDE_URLS in scope and _starts_document(message):
                start = message  # Hold the headers back until the body's new length is known.
                return
            if start is not None:
                message["body"] = without_hidden_urls(scope, message["body"])
                MutableHeaders(scope=start)["content-length"] = str(len(message["body"]))
                await send(start)
                start = None
            await send(message)

        await self._app(scope, receive, send_without_urls)


def _starts_document(message: Message) -> bool:
    """Return whether the message starts our own JSON, which comes in one piece.

    A job's stored file may be JSON too, but has an ETag.
    """
    if message["type"] != "http.response.start":
        return False
    headers = MutableHeaders(scope=message)
    return headers.get("content-type") == "application/json" and "etag" not in headers
