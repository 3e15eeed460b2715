"""A job of /v1/videos/sync lasts as long as its caller. No worker runs, so it never ends alone."""

import contextlib
import http.client
import json
import time

from support.servers import free_port
from support.service import PATIENCE, until

LEASE = 3


@contextlib.contextmanager
def waiting(site):
    """The connection of a call that has been queued, and its job's id."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", site.port, PATIENCE)) as call:
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        call.request("POST", "/v1/videos/sync", "prompt=A+cart", form)
        yield call, until(lambda: site.sql("SELECT id FROM jobs WHERE status = 'queued'"))[0].id


def status_of(site, job_id):
    return site.sql("SELECT status FROM jobs WHERE id = :id", id=job_id)[0].status


def refusal_of(call):
    answer = call.getresponse()
    return answer.status, answer.headers["x-should-retry"], json.load(answer)["error"]["code"]


def test_the_job_ends_with_its_call_and_not_before(new_site):
    site = new_site("embedded", lease_seconds=LEASE)
    api = site.api().ready()
    with waiting(site) as (call, job_id):
        started = time.monotonic()
        until(lambda: time.monotonic() > started + 1.5 * LEASE)
        assert status_of(site, job_id) == "queued"
    until(lambda: status_of(site, job_id) == "cancelled")
    assert "went silent" not in api.log

    with waiting(site) as (call, job_id):
        site.http.post(f"/jobs/{job_id}/cancel")
        assert refusal_of(call) == (409, "false", "cancelled")

    with waiting(site) as (call, job_id):
        api.stop()
        assert refusal_of(call) == (503, "false", "unavailable")
    assert status_of(site, job_id) == "cancelled"


def test_the_job_of_a_dead_api_is_cancelled_by_the_next_process(new_site, deployment):
    site = new_site(deployment, lease_seconds=LEASE if deployment == "cluster" else 3600)
    api = site.api().ready()
    with waiting(site) as (_, job_id):
        kept = site.http.post("/v1/videos", data={"prompt": "A cart"}).json()["id"]
        api.kill()
    site.run("api", "--port", free_port()).ready()
    until(lambda: status_of(site, job_id) == "cancelled")
    assert status_of(site, kept) == "queued"
