"""`wait` of both clients, above all where the event stream breaks or is missing."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from reelq.client import ApiError, AsyncClient, Client, Unreachable
from support.receiver import reply
from support.service import HELD, PATIENCE, until

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"
NOT_FOUND = reply(404, b'{"error": {"code": "not_found", "message": "No such job"}}')
PROMPT = "a line\N{LINE SEPARATOR}data: and another\x85"


@pytest.fixture(params=["sync", "async"])
def wait(request):
    """`wait(url, job_id, **options)`, on a client of its own."""

    def plainly(url, job_id, retry_seconds=60, **options):
        with Client(url, retry_seconds=retry_seconds) as client:
            return client.wait(job_id, **options)

    async def in_a_task(url, job_id, retry_seconds=60, **options):
        async with AsyncClient(url, retry_seconds=retry_seconds) as client:
            return await client.wait(job_id, **options)

    if request.param == "sync":
        return plainly
    return lambda *arguments, **options: asyncio.run(in_a_task(*arguments, **options))


def job_at(step):
    """A job that is cancelled at step 9."""
    job = dict(id="job_1", pool="default", priority="normal", tenant="default", attempts=1)
    job |= dict(request={"prompt": PROMPT}, warnings=[], timings={}, gpu_seconds=0)
    job |= dict(status="running" if step < 9 else "cancelled", progress={"step": step, "steps": 9})
    job |= dict.fromkeys(("queue_position", "eta_seconds", "error", "output", "provenance"))
    job |= dict.fromkeys(("metadata", "started_at", "finished_at"))
    return json.dumps(job | {"created_at": "2026-01-01T00:00:00Z"}, ensure_ascii=False).encode()


def events(*steps):
    return HEAD + b"".join(b": alive\n\ndata: %b\n\n" % job_at(step) for step in steps)


def script(receiver, *answers):
    """Returns a function that lists the requests so far, as "events" or "job_1"."""
    remaining = iter(answers)
    receiver.answer = lambda _: next(remaining, answers[-1])
    return lambda: [sent.path.partition("?")[0].rpartition("/")[2] for sent in receiver.received]


def test_a_stream_that_ends_or_breaks_is_taken_up_again(wait, receiver):
    cut_short, seen = events(4, 5)[:-40], []
    answers = events(1, 2), reply(200, job_at(3)), cut_short, b"", reply(200, job_at(6))
    asked = script(receiver, *answers, events(7, 9))
    job = wait(receiver.url, "job_1", on_update=seen.append)
    assert [state.progress.step for state in seen] == [1, 2, 3, 4, 6, 7, 9]
    assert (job, job.request) == (seen[-1], {"prompt": PROMPT})
    assert asked() == ["events", "job_1", "events", "job_1", "job_1", "events"]


def test_a_job_is_polled_where_a_proxy_refuses_the_stream(wait, receiver):
    asked = script(receiver, NOT_FOUND, *(reply(200, job_at(step)) for step in (1, 2, 9)))
    assert wait(receiver.url, "job_1").finished
    assert asked() == ["events", "job_1", "job_1", "job_1"]
    assert receiver.received[-1].path.endswith("?wait=25")


def test_a_job_that_is_deleted_meanwhile_is_not_found(wait, receiver):
    error = b'event: error\ndata: {"error": {"code": "not_found", "message": "Gone"}}\n\n'
    script(receiver, events(1) + error, NOT_FOUND)
    with pytest.raises(ApiError) as refused:
        wait(receiver.url, "job_1")
    assert (refused.value.status, refused.value.code) == (404, "not_found")


def test_an_outage_ends_a_wait_at_its_timeout_or_when_the_retries_run_out(wait, receiver):
    script(receiver, reply(200, job_at(1)), b"")
    with pytest.raises(TimeoutError, match="job_1 is still running"):
        wait(receiver.url, "job_1", timeout=0.05)
    script(receiver, events(1), b"")
    with pytest.raises(Unreachable):
        wait(receiver.url, "job_1", retry_seconds=0)


def test_an_error_in_on_update_ends_the_wait(wait, receiver):
    script(receiver, events(1, 9))
    with pytest.raises(ZeroDivisionError):
        wait(receiver.url, "job_1", on_update=lambda job: 1 / 0)


@pytest.mark.parametrize("deployment", ["embedded"])
def test_a_real_stream_shows_progress_and_the_end(wait, live):
    job, seen = live.submit(HELD), []

    def release_once_it_runs(state):
        seen.append(state.status)
        if state.progress.step:
            live.release(job)

    assert wait(live.url, job["id"], on_update=release_once_it_runs).output
    assert seen[-2:] == ["running", "succeeded"]


@pytest.mark.slow
def test_a_wait_times_out_on_a_quiet_stream_and_outlives_restarts_of_the_api(wait, new_site):
    site, seen = new_site("embedded"), []
    api, job = site.api().ready(), site.submit()
    with pytest.raises(TimeoutError, match="still queued"):
        wait(site.url, job["id"], timeout=2.1)
    with ThreadPoolExecutor() as threads:
        options = {"retry_seconds": PATIENCE, "timeout": PATIENCE, "on_update": seen.append}
        waiting = threads.submit(wait, site.url, job["id"], **options)
        for number in signal.SIGTERM, signal.SIGKILL:
            until(lambda: seen or waiting.done(), "an update")
            api.stop(number)
            seen.clear()
            api = site.api().ready()
        site.http.post(f"/jobs/{job['id']}/cancel").raise_for_status()
        assert waiting.result().status == "cancelled"
