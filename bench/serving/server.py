"""The HTTP client for a server under test: timed requests, and questions about its setup."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from ...jobs.auth.address_guard import is_loopback
from ...spec.errors import InvalidRequest

_ROUTE = "/v1/videos/sync"
_QUERY_SECONDS = 10


@dataclass
class Exchange:
    """A request and its response or failure. Times are on the `perf_counter` clock."""

    url: str
    seed: int
    path: Path
    """The file that holds the response's body, also for an error."""
    sent: float
    finished: float = 0
    status: int | None = None
    headers: httpx.Headers = field(default_factory=httpx.Headers)
    fault: str | None = None
    """Why the answer is missing or incomplete."""

    @property
    def peak_memory_mb(self) -> float | None:
        with suppress(KeyError, ValueError):
            value = float(self.headers["X-Peak-Memory-MB"])
            if 0 < value < math.inf:
                return value
        return None


class Server:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            base = httpx.URL(url.rstrip("/").removesuffix(_ROUTE).removesuffix("/v1"))
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise InvalidRequest(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000")
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise InvalidRequest("The API key holds characters that no key has; copy it again")
        self.url = str(base.copy_with(userinfo=b""))
        self.is_local = is_loopback(base.host)
        self._timeout = timeout
        self.http = httpx.AsyncClient(
            base_url=base,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(None, connect=_QUERY_SECONDS),
            # No keep-alive: if the server closed an idle connection, a request would fail.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            follow_redirects=True,
            trust_env=not self.is_local,
        )

    async def generate(self, form: dict[str, str], path: Path) -> Exchange:
        """Time one request until its whole file has arrived. It is never retried."""
        parts = {name: (None, value) for name, value in form.items()}
        with path.open("wb") as file:
            exchange = Exchange(self.url, int(form["seed"]), path, time.perf_counter())
            try:
                async with (
                    asyncio.timeout(self._timeout),
                    self.http.stream("POST", _ROUTE, files=parts) as response,
                ):
                    exchange.status, exchange.headers = response.status_code, response.headers
                    async for chunk in response.aiter_bytes():
                        file.write(chunk)
            except TimeoutError:
                exchange.fault = f"timed out after {self._timeout:g} s"
            except httpx.RequestError as error:
                exchange.fault = str(error) or type(error).__name__
        exchange.finished = time.perf_counter()
        return exchange

    async def ready_replicas(self, pool: str) -> int | None:
        """Return how many replicas serve a pool. Only reelq says, and only to an admin key."""
        with suppress(LookupError, TypeError):
            workers = (await self._get_json("/admin/workers"))["data"]
            serving = (
                worker for worker in workers if pool in worker["pools"] and not worker["drain"]
            )
            return sum(len(worker["replicas"]) for worker in serving) or None
        return None

    async def vllm_version(self) -> str | None:
        with suppress(LookupError, TypeError):
            return str((await self._get_json("/version"))["version"])
        return None

    async def _get_json(self, path: str) -> Any:
        with suppress(httpx.RequestError, ValueError):
            return (await self.http.get(path, timeout=_QUERY_SECONDS)).json()
        return None
