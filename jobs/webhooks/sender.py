"""Delivers the outbox. Every API process runs one sender, safely beside the others."""

import asyncio
import json
import logging
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any, TypeVar

import anyio
import httpx
from pydantic_core import to_json

from ... import __version__
from ...spec.job import Job
from ...spec.webhook import DeliveryAttempt
from ..auth.address_guard import AddressGuard, ForbiddenAddress, GuardedTransport
from ..db.database import Database, Row
from ..errors import Broken, NotFound, Unavailable
from . import outbox, signing

log = logging.getLogger(__name__)
T = TypeVar("T")

TIMEOUT_SECONDS = 15
_CONNECT_SECONDS = 5
CLAIM_SECONDS = 25
_POLL_SECONDS = 0.1
STOP_SECONDS = 2
# Of the webhooks in flight, one URL, host or tenant may have only this share. So a receiver that
# hangs delays nobody else's.
_SHARES = {"receiver": 1 / 32, "host": 1 / 8, "tenant": 1 / 2}
MOST_IN_FLIGHT = 512


class Sender:
    """Posts due webhooks, many at a time, and records how each attempt went."""

    def __init__(
        self,
        db: Database,
        read_job: Callable[[str], Job],
        guard: Callable[[], AddressGuard],
        most_in_flight: int = MOST_IN_FLIGHT,
    ) -> None:
        self._db, self._read_job, self._guard = db, read_job, guard
        self._limit = most_in_flight
        self._group_limits = {
            column: int(most_in_flight * share) for column, share in _SHARES.items()
        }
        self._in_flight: dict[asyncio.Task[None], Row] = {}
        self._threads = anyio.CapacityLimiter(3)  # This leaves most connections to the routes.

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Send in the background. At the end, unanswered webhooks are released to other senders."""
        polling = asyncio.create_task(self._poll())
        try:
            yield
        finally:
            polling.cancel()
            await self.settle(STOP_SECONDS)
            unanswered = dict(self._in_flight)
            for task in unanswered:
                task.cancel()
            if unanswered:
                with suppress(Unavailable, Broken), anyio.move_on_after(STOP_SECONDS):
                    await self._in_thread(outbox.release, self._db, unanswered.values())

    async def start_due(self) -> int:
        """Start sending the due webhooks that fit within the limits, and return how many."""
        claims = await self._in_thread(self._claim, list(self._in_flight.values()))
        for claimed in claims:
            task = asyncio.create_task(self._deliver(claimed))
            self._in_flight[task] = claimed
            task.add_done_callback(self._in_flight.pop)
        return len(claims)

    async def settle(self, seconds: float | None = None) -> None:
        """Wait for the webhooks that are in flight."""
        if self._in_flight:
            await asyncio.wait(self._in_flight, timeout=seconds)

    async def _poll(self) -> None:
        while True:
            try:
                if not await self.start_due():
                    await self._pause()
            except (Unavailable, Broken):
                await asyncio.sleep(1)  # Upkeep reports the outage.
            except Exception:
                log.exception("Looking for webhooks to send failed")
                await asyncio.sleep(5)

    async def _pause(self) -> None:
        """Pause, but only until all webhooks in flight are answered, as more may be waiting."""
        if self._in_flight:
            await self.settle(_POLL_SECONDS)
        else:
            await asyncio.sleep(_POLL_SECONDS)

    def _claim(self, in_flight: list[Row]) -> list[Row]:
        """Claim the due webhooks that keep each receiver, host and tenant within its limit."""
        used = Counter(group for row in in_flight for group in _groups_of(row))
        full: dict[str, list[str]] = {column: [] for column in _SHARES}
        for (column, value), count in used.items():
            if count >= self._group_limits[column]:
                full[column].append(value)
        chosen = []
        for row in outbox.due(self._db, but=full)[: self._limit - len(in_flight)]:
            groups = _groups_of(row)
            if all(used[column, value] < self._group_limits[column] for column, value in groups):
                used.update(groups)
                chosen.append(row.id)
        return list(outbox.claim(self._db, chosen, CLAIM_SECONDS)) if chosen else []

    async def _deliver(self, claimed: Row) -> None:
        try:
            body, headers, guard = await self._in_thread(self._prepare, claimed)
            attempt = await _post(claimed.url, body, headers, guard)
            await self._in_thread(outbox.record_attempt, self._db, claimed, attempt)
        except (NotFound, Unavailable, Broken):
            return  # Either the job was deleted, or the claim expires and the webhook is retried.
        except Exception:
            log.exception("%s: the webhook could not be sent", claimed.id)
            return
        if attempt.error:  # The URL stays out of the log: it may hold a token.
            log.warning(
                "%s: webhook %s: %s", claimed.job_id or claimed.type, claimed.id, attempt.error
            )

    def _prepare(self, claimed: Row) -> tuple[bytes, dict[str, str], AddressGuard]:
        data = self._read_job(claimed.job_id) if claimed.job_id else json.loads(claimed.data)
        body = to_json({"type": claimed.type, "timestamp": claimed.created_at, "data": data})
        headers = signing.signed_headers(self._db, claimed.tenant, claimed.id, body.decode())
        return body, headers, self._guard()

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await anyio.to_thread.run_sync(
            function, *arguments, abandon_on_cancel=True, limiter=self._threads
        )


def _groups_of(row: Row) -> list[tuple[str, str]]:
    """Return the receiver, host and tenant that a webhook counts against, as column and value."""
    return [(column, getattr(row, column)) for column in _SHARES]


async def _post(
    url: str, body: bytes, headers: dict[str, str], guard: AddressGuard
) -> DeliveryAttempt:
    started_at, start = datetime.now(UTC), time.monotonic()
    status = None
    try:
        # A client, unlike the bare transport, would add redirects, cookies, proxies and logs.
        async with asyncio.timeout(TIMEOUT_SECONDS), GuardedTransport(guard) as transport:
            response = await transport.handle_async_request(_request(url, body, headers))
            status = response.status_code
            await response.aclose()
        error = None if response.is_success else f"The receiver answered {status}"
        if response.is_redirect:
            error = f"{error}; redirects are not followed"
    except ForbiddenAddress as refusal:
        error = refusal.message
    except TimeoutError:
        error = f"The receiver did not answer within {TIMEOUT_SECONDS} seconds"
    except (httpx.ConnectError, httpx.ConnectTimeout, ssl.SSLError) as fault:
        error = f"No connection to the receiver: {str(fault) or 'it timed out'}"
    except (httpx.InvalidURL, UnicodeError):
        error = "The URL is not usable"
    except httpx.TransportError:  # Its message may quote the receiver, so it is not kept.
        error = "The receiver hung up, or did not answer in HTTP"
    seconds = round(time.monotonic() - start, 3)
    return DeliveryAttempt(started_at=started_at, seconds=seconds, status_code=status, error=error)


def _request(url: str, body: bytes, headers: dict[str, str]) -> httpx.Request:
    request = httpx.Request(
        "POST",
        url,
        content=body,
        headers={"content-type": "application/json", "user-agent": f"reelq/{__version__}"}
        | headers,
        extensions={"timeout": {"connect": _CONNECT_SECONDS}},
    )
    if request.url.userinfo:
        return next(httpx.BasicAuth(request.url.username, request.url.password).auth_flow(request))
    return request
