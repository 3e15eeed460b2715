"""The route that streams a job's progress as server-sent events.

It is not one of FastAPI's generator routes. Those keep the last event of every waiting stream in
memory, and have sent their status before they can find that the answer is a 204.
"""

import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.sse import EventSourceResponse, format_sse_event

from ..jobs.errors import DatabaseUnavailable, NotFound
from ..jobs.service import JobService
from ..spec.errors import ReelqError
from ..spec.job import UNFINISHED, Failure, Status
from .capacity import in_tenant_thread, slot_of
from .dependencies import JobReader, Service, identify
from .errors import ErrorBody, documented
from .read_only import without_hidden_urls

router = APIRouter(prefix="/jobs", tags=["Jobs"])

MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.25, 7.0
_READS_PER_SECOND = 100
# Proxies close a connection that has been silent for a while.
KEEP_ALIVE_SECONDS = 7.0
_LAST_ID = "end"
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The events", "content": {"text/event-stream": {}}},
    204: {"description": "`Last-Event-ID` says that the caller has seen the end"},
}


class StreamPacer:
    """Paces the streams of one API process, so that many of them do not flood the database.

    Each status has its own pace, so a long queue does not slow the progress of running jobs.
    """

    def __init__(self) -> None:
        self._waiting = Counter[Status]()

    @contextmanager
    def pause(self, status: Status) -> Iterator[float]:
        """Count a stream as waiting, and yield the seconds until it may read its job again."""
        self._waiting[status] += 1
        seconds = self._waiting[status] / _READS_PER_SECOND
        try:
            yield min(max(seconds, MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
        finally:
            self._waiting[status] -= 1


@router.get(
    "/{job_id}/events", response_class=Response, responses=_RESPONSES | documented(NotFound)
)
async def follow_job(
    job_id: str,
    http: Request,
    caller: JobReader,
    service: Service,
    token: Annotated[str | None, Query(description="A token, for want of a header.")] = None,
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    """Follow a job until it ends. Each event's `data` is the whole job, as it is at that moment."""
    job = await in_tenant_thread(
        http, service.get, job_id, caller.scope, base_url=str(http.base_url)
    )
    if job.finished and last_event_id == _LAST_ID:
        return Response(status_code=204)  # Only this keeps an EventSource from reconnecting.
    slot_of(http).start_waiting()
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    events = _events(http, service, job_id, caller.scope)
    return EventSourceResponse(events, headers=headers)


async def _events(
    http: Request, service: JobService, job_id: str, tenant: str | None
) -> AsyncIterator[bytes]:
    """Yield an event whenever the job has changed, until it ends.

    A waiting stream keeps only a hash of its last event, since a job may have a long prompt.
    """
    status: Status = "queued"
    sent_hash, sent_at = 0, time.monotonic()
    yield format_sse_event(retry=1000)
    while not service.waiters.dismissed:
        try:
            with suppress(DatabaseUnavailable):
                await identify(http)  # The stream ends with its key or token.
                status, event = await in_tenant_thread(
                    http, _read_event, http, service, job_id, tenant
                )
                if hash(event) != sent_hash:
                    sent_hash, sent_at = hash(event), time.monotonic()
                    yield event
                del event
        except ReelqError as error:
            body = ErrorBody(error=Failure(code=error.code, message=error.message))
            yield format_sse_event(event="error", data_str=body.model_dump_json())
            return
        if status not in UNFINISHED:
            return
        if time.monotonic() - sent_at > KEEP_ALIVE_SECONDS:
            sent_at = time.monotonic()
            yield b":\n\n"  # This is an empty comment.
        with http.app.state.stream_pacer.pause(status) as seconds:
            await service.waiters.until_ended(job_id, seconds)


def _read_event(
    http: Request, service: JobService, job_id: str, tenant: str | None
) -> tuple[Status, bytes]:
    """Return the job's status and its event."""
    job = service.get(job_id, tenant, base_url=str(http.base_url))
    # Some readers end a line at characters such as U+2028, so those are escaped.
    data = without_hidden_urls(http.scope, job.model_dump_json(ensure_ascii=True).encode())
    event_id = _LAST_ID if job.finished else job.status
    return job.status, b"id: %s\ndata: %s\n\n" % (event_id.encode(), data)
