"""A job of /v1/videos/sync lasts as long as its caller. No worker runs, so it never ends alone."""

import contextlib
from dataclasses import replace

import pytest

from reelq.jobs.queue import hang_ups, transitions
from reelq.spec.job import Tenant
from reelq.spec.request import JobRequest
from reelq.spec.resolve import resolve
from support.api import answer_on, send_by_hand, serving
from support.queues import TINY, result_at
from support.servers import free_port
from support.service import until

LEASE = 3


@contextlib.contextmanager
def waiting(http, site, *headers):
    """Yield the socket of a call that has been queued, and its job's id."""
    form = "Content-Type: application/x-www-form-urlencoded", "Content-Length: 8"
    with send_by_hand(http, "POST /v1/videos/sync", *form, *headers, body=b"prompt=a") as call:
        yield call, until(lambda: site.sql("SELECT id FROM jobs WHERE status = 'queued'"))[0].id


def status_of(site, job_id):
    return site.sql("SELECT status FROM jobs WHERE id = :id", id=job_id)[0].status


def refusal_of(call):
    answer = answer_on(call)
    return answer.status_code, answer.headers["x-should-retry"], answer.json()["error"]["code"]


def test_the_job_ends_with_its_call_and_not_before(new_queue):
    queue = new_queue(lease_seconds=0.5)
    with serving(queue.service) as http:
        with waiting(http, queue) as (call, job_id):
            first = queue.sql("SELECT awaited_until FROM jobs")
            until(lambda: queue.sql("SELECT awaited_until FROM jobs") > first, "a renewal")
            assert status_of(queue, job_id) == "queued"
        until(lambda: status_of(queue, job_id) == "cancelled")

        with waiting(http, queue) as (call, job_id):
            http.post(f"/jobs/{job_id}/cancel")
            assert refusal_of(call) == (409, "false", "cancelled")


def test_a_call_with_an_idempotency_key_can_hang_up_and_come_back_for_its_clip(queue):
    replica, key = queue.join(), "Idempotency-Key: once"
    with serving(queue.service) as http:
        with waiting(http, queue, key) as (_, job_id):
            until(lambda: queue.service.waiters.waiting)
        until(lambda: not queue.service.waiters.waiting)
        assert hang_ups.cancel_abandoned(queue.db, no_api_runs=True) == []
        with waiting(http, queue, key) as (call, _):
            claim = queue.claim(replica)
            recipe = resolve(JobRequest(prompt="a"), TINY).model_dump_json()
            transitions.record(queue.db, claim.ticket, recipe=recipe)
            result = result_at(queue.upload(claim.ticket))
            result = replace(result, provenance=result.provenance | {"peak_memory_mb": 1})
            transitions.complete(queue.db, claim.ticket, result, 1)
            answer = answer_on(call)
    assert (answer.content, answer.headers["X-Request-Id"]) == (b"clip", job_id)
    assert len(queue.sql("SELECT id FROM jobs")) == 1


def test_upkeep_cancels_only_the_jobs_that_are_no_longer_renewed(queue):
    kept, renewed, abandoned = (
        queue.service.submit(JobRequest(prompt="A cart"), Tenant(), while_awaited=awaited).id
        for awaited in (False, True, True)
    )
    hang_ups.renew(queue.db, [renewed], 3600)
    hang_ups.renew(queue.db, [abandoned, kept], -1)
    assert hang_ups.cancel_abandoned(queue.db) == [abandoned]
    assert hang_ups.cancel_abandoned(queue.db, no_api_runs=True) == [renewed]
    assert status_of(queue, kept) == "queued"


@pytest.mark.slow
def test_an_api_that_stops_tells_its_callers_and_cancels_their_jobs(new_site):
    site = new_site("embedded")
    api = site.api().ready()
    with waiting(site.http, site) as (call, job_id):
        api.stop()
        assert refusal_of(call) == (503, "false", "unavailable")
    assert status_of(site, job_id) == "cancelled"


@pytest.mark.slow
def test_the_job_of_a_dead_api_is_cancelled_by_the_next_process(new_site, deployment):
    site = new_site(deployment, lease_seconds=LEASE if deployment == "cluster" else 3600)
    api = site.api().ready()
    with waiting(site.http, site) as (_, job_id):
        kept = site.http.post("/v1/videos", data={"prompt": "A cart"}).json()["id"]
        api.kill()
    site.run("api", "--port", free_port()).ready()
    until(lambda: status_of(site, job_id) == "cancelled")
    assert status_of(site, kept) == "queued"
