"""Follows a job to its end by its event stream, or by long polling if a proxy blocks that."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import suppress
from typing import NotRequired, TypedDict

import httpx
from pydantic import ValidationError

from ..spec.job import Job
from .session import TIMEOUT_SECONDS, Session

_SILENCE_SECONDS = 45
"""A stream that is silent this long is dead, since the server sends a comment every 15 seconds."""
_STREAM_RETRY_SECONDS = 30
"""How long to poll before trying the stream again, after it has given nothing."""
_MIN_STREAM_SECONDS = 2
_SHORT_POLL_SECONDS = 0.5
_LONG_POLL_SECONDS = 25


class _Get(TypedDict):
    """The arguments of a GET request."""

    url: str
    timeout: float
    params: NotRequired[dict[str, float]]


class Watch:
    """One wait for a job. `jobs` and `async_jobs` only move bytes, and the other methods decide.

    A request that goes wrong in any way is followed by a plain read of the job. That read is
    retried like any call, and raises the error if there is one.
    """

    def __init__(self, session: Session, path: str, timeout: float, wants_progress: bool) -> None:
        self._session, self._path, self._timeout = session, path, timeout
        self._deadline = time.monotonic() + timeout
        self._poll_seconds = _SHORT_POLL_SECONDS if wants_progress else _LONG_POLL_SECONDS
        self._job: Job | None = None
        self._poll_until = 0.0
        self._stop_reading_at = 0.0
        self._unparsed = b""

    def jobs(self) -> Generator[Job, None, None]:
        """Yield the job's states, up to the one in which it has ended."""
        http = self._session.http
        while request := self._next_request():
            with suppress(httpx.RequestError), http.stream("GET", **request) as response:
                for chunk in response.iter_bytes():
                    yield from self._jobs_in(chunk)
                    if self._should_stop_reading():
                        break
            if job := self._conclude_request():
                yield job

    async def async_jobs(
        self,
        http: httpx.AsyncClient,
        in_thread: Callable[[Callable[[], Job | None]], Awaitable[Job | None]],
    ) -> AsyncGenerator[Job, None]:
        """Yield the same states as `jobs`, without holding a thread while it waits."""
        while request := self._next_request():
            with suppress(httpx.RequestError):
                async with http.stream("GET", **request) as response:
                    async for chunk in response.aiter_bytes():
                        for state in self._jobs_in(chunk):
                            yield state
                        if self._should_stop_reading():
                            break
            if job := await in_thread(self._conclude_request):
                yield job

    def _next_request(self) -> _Get | None:
        """Choose between the stream and a poll. Return None once the job has ended."""
        if self._has_ended():
            return None
        self._check_deadline()
        self._unparsed = b""
        seconds_left = self._seconds_left()
        if seconds_left < _MIN_STREAM_SECONDS or time.monotonic() < self._poll_until:
            self._stop_reading_at = self._deadline + TIMEOUT_SECONDS
            return self._poll_request(self._poll_seconds)
        # Polling comes next, unless the stream gives a job.
        self._poll_until = time.monotonic() + _STREAM_RETRY_SECONDS
        # A read cannot be cut short, so none may start that could outlast the deadline.
        silence = min(_SILENCE_SECONDS, seconds_left / 2)
        self._stop_reading_at = self._deadline - silence
        return _Get(url=f"{self._path}/events", timeout=silence)

    def _poll_request(self, seconds: float) -> _Get:
        wait = min(seconds, self._seconds_left())
        return _Get(url=self._path, params={"wait": wait}, timeout=TIMEOUT_SECONDS + wait)

    def _jobs_in(self, chunk: bytes) -> Iterator[Job]:
        """Yield the job of each event that the chunk completes."""
        # httpx's `iter_lines` would also split at U+2028 within a prompt.
        *lines, self._unparsed = (self._unparsed + chunk).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            if job := self._update_from(line.removeprefix(b"data:")):
                self._poll_until = 0
                yield job

    def _conclude_request(self) -> Job | None:
        """Return a poll's answer, or read the job if the request did not see it end."""
        if self._has_ended():
            return None
        if not self._update_from(self._unparsed):
            poll = self._poll_request(_SHORT_POLL_SECONDS)
            self._job = self._session.ask(
                Job,
                "GET",
                poll["url"],
                params=poll["params"],
                timeout=poll["timeout"],
                on_wait=lambda cause: self._check_deadline(),
            )
        return self._job

    def _update_from(self, text: bytes) -> Job | None:
        """Take a text as the job's new state, if it is a job."""
        try:
            self._job = Job.model_validate_json(text)
        except ValidationError:
            return None
        self._session.has_answered = True
        return self._job

    def _has_ended(self) -> bool:
        return self._job is not None and self._job.finished

    def _should_stop_reading(self) -> bool:
        return self._has_ended() or time.monotonic() > self._stop_reading_at

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def _check_deadline(self) -> None:
        job = self._job
        if job and self._seconds_left() == 0:
            raise TimeoutError(f"Job {job.id} is still {job.status} after {self._timeout:g} s")
