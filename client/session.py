"""The connection pool to one server. It retries failed calls, and turns refusals into errors."""

import contextlib
import functools
import hashlib
import itertools
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from .. import __version__
from ..spec.errors import InvalidRequest, ReelqError
from .errors import ApiError, Unreachable

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

TIMEOUT_SECONDS = 30.0
LONG_CALL_SECONDS = 3600
"""The timeout of a call that goes through all rows of a batch."""
_TEMPORARY_STATUSES = {429, 502, 503, 504}
_PROXY_SETTINGS = {
    413: "its limit on bodies, which is client_max_body_size in nginx",
    504: "its timeout, which is proxy_read_timeout in nginx",
}
# A server that has never answered is more likely a wrong URL than a restart.
_FIRST_CONTACT_SECONDS = 2.0
_NEVER = threading.Event()
CANCELLED = ContextVar("cancelled", default=_NEVER)
"""For a call that `AsyncClient` runs in a thread, the event that its task was cancelled."""


class Session:
    """The URL, the key and the connections that a client's calls share."""

    def __init__(self, url: str, api_key: str | None, retry_seconds: float) -> None:
        base = parse_http_url(url)
        if base is None:
            raise InvalidRequest(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000")
        headers = {"User-Agent": f"reelq/{__version__}"}
        if api_key := checked_key(api_key or "", "The API key"):
            headers["Authorization"] = f"Bearer {api_key}"
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        self._retry_seconds = retry_seconds
        self.has_answered = False
        # httpx does not send the key along when a redirect leads to another host, such as S3.
        self._options: dict[str, Any] = {
            "base_url": base,
            "headers": headers,
            "timeout": TIMEOUT_SECONDS,
            "follow_redirects": True,
            "trust_env": base.host not in ("127.0.0.1", "localhost", "::1"),  # Bypass proxies.
        }
        # Each wait holds a connection, so a limit on them would block every other call.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
        self.http = httpx.Client(**self._options, limits=limits)

    def new_async_http(self) -> httpx.AsyncClient:
        """Return an asynchronous HTTP client for the same server.

        It keeps no idle connection, which would belong to an event loop that may end.
        """
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.AsyncClient(**self._options, limits=limits)

    def ask(self, model: type[Model], method: str, path: str, **options: Any) -> Model:
        """Make a `call` whose answer is JSON, and parse that as `model`."""
        answer = self.call(method, path, httpx.Response.read, **options)
        with contextlib.suppress(ValidationError):
            return model.model_validate_json(answer)
        message = f"{self.url} does not answer as reelq does; check the URL and its version"
        raise ApiError(200, "unexpected_answer", message)

    def find(self, model: type[Model], path: str) -> Model | None:
        """Return what a GET answers, or None for a 404."""
        try:
            return self.ask(model, "GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def has_file(self, path: str) -> bool:
        """Whether the server can give the file at a route. This fetches only its first byte."""
        try:
            self.call("GET", path, lambda response: None, headers={"Range": "bytes=0-0"})
        except ApiError:
            return False
        return True

    def delete_existing(self, path: str, **options: Any) -> None:
        """Delete something that the caller has just seen to exist."""
        try:
            self.call("DELETE", path, httpx.Response.read, **options)
        except ApiError as error:
            if error.status != 404:  # A 404 means that an earlier try worked but got no answer.
                raise

    def download(self, path: str, sha256: str, target: Path) -> Path:
        """Save a file. `target` appears only once all has arrived and its checksum is right."""
        partial = target.with_name(f".{secrets.token_hex(8)}.part")
        try:
            self.call("GET", path, functools.partial(_save, path=partial, sha256=sha256))
            return partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def pages(self, page: type[Any], path: str, query: dict[str, Any]) -> Iterator[Any]:
        """Yield the entries of a list, which is fetched a `page` at a time."""
        while True:
            found = self.ask(page, "GET", path, params=query)
            yield from found.data
            if found.next_cursor is None:
                return
            query = query | {"cursor": found.next_cursor}

    def call(
        self,
        method: str,
        path: str,
        read: Callable[[httpx.Response], T],
        on_wait: Callable[[ReelqError], None] | None = None,
        retry: bool = True,
        **options: Any,
    ) -> T:
        """Send a request that is safe to repeat, and pass its streamed answer to `read`.

        Lost connections, outages and full queues are retried, even halfway through `read`.
        `on_wait` is called with the cause before each pause.
        """
        stop_if_cancelled()
        failing_since = None
        for attempt in itertools.count():
            pause = min(0.1 * 2 ** min(attempt, 6), 5) * random.uniform(1, 1.5)
            failure: ApiError | Unreachable
            try:
                with self.http.stream(method, path, **options) as response:
                    self.has_answered = True
                    _require_same_method(method, response)
                    if response.is_success:
                        return read(response)
                    failure = _refusal(response)
                    if response.status_code not in _TEMPORARY_STATUSES:
                        raise failure
                    with contextlib.suppress(KeyError, ValueError):
                        pause = max(pause, int(response.headers["Retry-After"]))
            except httpx.RequestError as error:
                peer = error.request.url.copy_with(userinfo=b"", raw_path=b"")
                failure = Unreachable(
                    f"No answer from {peer} ({str(error) or type(error).__name__}). Check that "
                    "the server runs, and that --url or REELQ_URL names it"
                )
            retry_seconds = self._retry_seconds if retry else 0
            if not self.has_answered:
                retry_seconds = min(retry_seconds, _FIRST_CONTACT_SECONDS)
            if failing_since is None:
                failing_since = time.monotonic()
            if time.monotonic() + pause - failing_since > retry_seconds:
                break
            if on_wait:
                on_wait(failure)
            stop_if_cancelled(after=pause)
        raise failure

    def close(self) -> None:
        self.http.close()


def parse_http_url(url: str) -> httpx.URL | None:
    """Parse an http or https URL with a host, and return None for anything else."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        return None
    return parsed if parsed.scheme in ("http", "https") and parsed.host else None


def checked_key(key: str, name: str) -> str:
    """Return a key without surrounding space, and refuse one that no header can carry."""
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidRequest(f"{name} holds characters that no key has; copy it again")
    return key


def _require_same_method(method: str, response: httpx.Response) -> None:
    """Refuse the answer to a call that a redirect has turned into a GET, and so left undone."""
    if response.request.method != method:
        place = response.url.copy_with(userinfo=b"", query=None)
        raise ApiError(
            response.history[0].status_code,
            "redirected",
            f"The {method} was redirected to {place}, so nothing was done; give --url or REELQ_URL "
            "the server's final address",
        )


def _refusal(response: httpx.Response) -> ApiError:
    response.read()
    try:
        error = response.json()["error"]
        return ApiError(response.status_code, error["code"], error["message"])
    except (ValueError, KeyError, TypeError):
        # A proxy or the store has answered. The query is left out, since it may hold a signature.
        place = response.url.copy_with(userinfo=b"", query=None)
        message = f"{place} answered {response.status_code} {response.reason_phrase}"
        if response.status_code in _PROXY_SETTINGS:
            message += f"; if that is a proxy, raise {_PROXY_SETTINGS[response.status_code]}"
        return ApiError(response.status_code, "http_error", message)


def _save(response: httpx.Response, path: Path, sha256: str) -> None:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in response.iter_bytes():
            stop_if_cancelled()
            digest.update(chunk)
            file.write(chunk)
    if digest.hexdigest() != sha256:
        raise ApiError(
            response.status_code,
            "checksum_mismatch",
            f"The clip came with SHA-256 {digest.hexdigest()}, not the recorded {sha256}",
        )


def stop_if_cancelled(*, after: float = 0) -> None:
    """Sleep for `after` seconds, and raise as soon as the calling task is cancelled."""
    if CANCELLED.get().wait(after):
        raise CancelledError
