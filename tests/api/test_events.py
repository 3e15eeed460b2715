"""`GET /jobs/{id}/events`, on a real socket. The test plays the worker."""

import contextlib
import json

import pytest

from reelq.api import events
from reelq.jobs.auth import keys
from reelq.jobs.errors import DatabaseUnavailable
from reelq.jobs.queue import transitions
from support.api import bearer, refusal
from support.service import until

sqlite_only = pytest.mark.parametrize("database", ["sqlite"])


@pytest.fixture(autouse=True)
def quick_pace(monkeypatch):
    monkeypatch.setattr(events, "MIN_POLL_SECONDS", 0.01)
    monkeypatch.setattr(keys, "TRUST_SECONDS", 0)


@contextlib.contextmanager
def following(http, job, **options):
    """Yield an iterator of the stream's data."""
    with http.stream("GET", f"/jobs/{job.id}/events", **options) as answer:
        assert answer.headers["Content-Type"].startswith("text/event-stream")
        yield (json.loads(line[6:]) for line in answer.iter_lines() if line.startswith("data: "))


def first(stream, condition):
    return next(filter(condition, stream))


def test_a_stream_tells_position_progress_and_the_end(queue, served):
    replica, ahead = queue.join(), queue.submit()
    job = queue.submit(prompt="One\u2028line\x85only\n\ndata: {}")
    with following(served, job) as stream:
        opening = next(stream)
        assert (opening["queue_position"], opening["request"]) == (2, job.request)
        served.post(f"/jobs/{ahead.id}/cancel")
        first(stream, lambda job: job["queue_position"] == 1)
        ticket = queue.claim(replica).ticket
        transitions.heartbeat(queue.db, ticket, 60, 3, 1)
        assert first(stream, lambda job: job["progress"]["step"] == 3)["status"] == "running"
        queue.complete(ticket)
        *_, last = stream
    assert served.get(last["output"]["url"]).content == b"clip"


@sqlite_only
def test_a_reconnect_gets_the_end_that_it_missed_and_only_once(queue, served):
    job = queue.submit()
    with following(served, job) as stream:
        next(stream)
        until(lambda: queue.service.waiters.waiting)
    until(lambda: not queue.service.waiters.waiting, "the server to notice the hang-up")
    served.post(f"/jobs/{job.id}/cancel")
    path = f"/jobs/{job.id}/events"
    missed = served.get(path, headers={"Last-Event-ID": "queued"}).text
    assert missed.count("data: ") == 1 and "id: end\n" in missed and '"cancelled"' in missed
    assert served.get(path, headers={"Last-Event-ID": "end"}).status_code == 204


@sqlite_only
def test_a_stream_outlasts_an_outage_and_repeats_nothing(queue, served, monkeypatch):
    def away(*arguments, **options):
        raise DatabaseUnavailable("The database is away")

    monkeypatch.setattr(events, "KEEP_ALIVE_SECONDS", 0)
    job = queue.submit()
    with served.stream("GET", f"/jobs/{job.id}/events") as answer:
        lines = filter(None, answer.iter_lines())
        first(lines, lambda line: line.startswith("data: "))
        assert [next(lines) for _ in range(3)] == [":"] * 3
        with monkeypatch.context() as patch:
            patch.setattr(queue.service, "get", away)
            assert [next(lines) for _ in range(5)] == [":"] * 5
        transitions.cancel(queue.db, job.id)
        assert '"cancelled"' in [*lines][-1]


@sqlite_only
def test_a_stream_says_that_its_job_was_deleted_and_ends_when_the_api_stops(queue, served):
    deleted, kept = queue.submit(), queue.submit()
    with following(served, deleted) as gone, following(served, kept) as cut:
        next(gone), next(cut)
        served.delete(f"/jobs/{deleted.id}")
        assert [*gone][-1]["error"]["code"] == "not_found"
        queue.service.waiters.dismiss()
        assert {job["status"] for job in cut} <= {"queued"}
    refusal(served.get(f"/jobs/{deleted.id}/events"), 404)


@sqlite_only
def test_the_url_takes_a_token_but_no_key_and_the_stream_ends_with_it(queue, served):
    (key, secret), job = keys.create(queue.db, "default"), queue.submit()
    token = served.post("/tokens", json={"job_id": job.id}, headers=bearer(secret)).json()["token"]
    assert "never a key" in refusal(served.get(f"/jobs/{job.id}/events?token={secret}"), 401)
    refusal(served.get(f"/jobs/{job.id}?token={token}"), 401)
    with following(served, job, params={"token": token}) as stream:
        assert next(stream)["id"] == job.id
        keys.revoke(queue.db, key.id)
        assert [*stream][-1]["error"]["code"] == "unauthorized"


@sqlite_only
def test_more_streams_than_threads_or_connections_can_be_open(queue, served):
    job = queue.submit()
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(following(served, job)) for _ in range(50)]
        served.post(f"/jobs/{job.id}/cancel").raise_for_status()
        assert {[*stream][-1]["status"] for stream in streams} == {"cancelled"}
