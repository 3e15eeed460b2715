"""Follows a job to its end, by its event stream or, where there is none, by long polling."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

import httpx
from pydantic import ValidationError

from ..spec.job import Job
from .session import TIMEOUT_SECONDS, Session

_SILENCE_SECONDS = 45
"""The server sends a comment every 15 seconds, so a stream that is silent this long is dead."""
_SECONDS_WITHOUT_STREAM = 30
"""How long to poll after a stream has given nothing, as that of release 1 always does."""
_SHORT_POLL_SECONDS, _LONG_POLL_SECONDS = 0.5, 25


class Watch:
    """One wait. `jobs` and `async_jobs` only move bytes, and the other methods decide.

    A request that goes wrong in any way is followed by a plain read of the job. That read is
    retried like any call, and raises the error if there is one.
    """

    def __init__(self, session: Session, path: str, timeout: float, wants_progress: bool) -> None:
        self._session, self._path, self._timeout = session, path, timeout
        self._deadline = time.monotonic() + timeout
        self._poll_seconds = _SHORT_POLL_SECONDS if wants_progress else _LONG_POLL_SECONDS
        self._job: Job | None = None
        self._poll_until = 0.0

    def jobs(self) -> Generator[Job, None, None]:
        """The job's states, up to the one in which it has ended."""
        while request := self._next_request():
            with suppress(httpx.RequestError), self._session.http.stream(**request) as response:
                for chunk in response.iter_bytes():
                    yield from self._jobs_in(chunk)
                    if time.monotonic() > self._leave_at:
                        break
            if job := self._conclude():
                yield job

    async def async_jobs(
        self,
        http: httpx.AsyncClient,
        in_thread: Callable[[Callable[[], Job | None]], Awaitable[Job | None]],
    ) -> AsyncGenerator[Job, None]:
        while request := self._next_request():
            with suppress(httpx.RequestError):
                async with http.stream(**request) as response:
                    async for chunk in response.aiter_bytes():
                        for each in self._jobs_in(chunk):
                            yield each
                        if time.monotonic() > self._leave_at:
                            break
            if job := await in_thread(self._conclude):
                yield job

    def _next_request(self) -> dict[str, Any] | None:
        if self._job and self._job.finished:
            return None
        self._check_deadline()
        self._unread, left = b"", self._seconds_left()
        if left < 2 or time.monotonic() < self._poll_until:
            self._leave_at = self._deadline + TIMEOUT_SECONDS
            return self._poll(self._poll_seconds)
        # The stream's first job takes this back.
        self._poll_until = time.monotonic() + _SECONDS_WITHOUT_STREAM
        # A read cannot be cut short, so none may start that could outlast the deadline.
        silence = min(_SILENCE_SECONDS, left / 2)
        self._leave_at = self._deadline - silence
        return {"method": "GET", "url": f"{self._path}/events", "timeout": silence}

    def _poll(self, seconds: float) -> dict[str, Any]:
        hold = min(seconds, self._seconds_left())
        timeout = TIMEOUT_SECONDS + hold
        return {"method": "GET", "url": self._path, "params": {"wait": hold}, "timeout": timeout}

    def _jobs_in(self, chunk: bytes) -> Iterator[Job]:
        """httpx's `iter_lines` is of no use here: it also splits at U+2028 within a prompt."""
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (job := self._take(line.removeprefix(b"data:"))):
                self._poll_until = 0
                if job.finished:
                    self._leave_at = 0
                yield job

    def _conclude(self) -> Job | None:
        """The answer of a poll, or the job as it is after a request that did not see it end."""
        if self._job and self._job.finished:
            return None
        if not self._take(self._unread):
            request = self._poll(_SHORT_POLL_SECONDS)
            path = request.pop("url")
            self._job = self._session.ask(Job, path=path, on_wait=self._check_deadline, **request)
        return self._job

    def _take(self, text: bytes) -> Job | None:
        with suppress(ValidationError):
            self._job = Job.model_validate_json(text)
            self._session.has_answered = True
            return self._job
        return None

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def _check_deadline(self, cause: object = None) -> None:
        if (job := self._job) and not self._seconds_left():
            raise TimeoutError(f"Job {job.id} is still {job.status} after {self._timeout:g} s")
