"""Webhooks and keys with real processes."""

import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from standardwebhooks import Webhook

from support.api import bearer, refusal
from support.receiver import reply
from support.servers import free_port
from support.service import QUICK, until
from support.service_fixtures import cluster_is_slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "webhook_receiver.py"


def delivery_of(site, job, attempts):
    def once_tried():
        found = site.http.get("/webhooks/deliveries", params={"job_id": job["id"]}).json()["data"]
        return found and len(found[0]["attempts"]) >= attempts and found[0]

    return until(once_tried, f"attempt {attempts} of a webhook")


@cluster_is_slow
def test_the_example_receiver_verifies_deduplicates_and_downloads(live, tmp_path):
    secret, port = live.http.get("/webhooks/secret").json()["secret"], free_port()
    url, command = (
        f"http://127.0.0.1:{port}/",
        [sys.executable, EXAMPLE, tmp_path, f"--port={port}"],
    )
    env = live.env | {"WEBHOOK_SECRET": secret}
    with subprocess.Popen(command, env=env, stdout=-1, stderr=-1, text=True) as example:
        try:
            assert any("running on" in line for line in example.stderr)
            assert httpx.post(url, json={"type": "job.failed"}, trust_env=False).status_code == 401

            job = live.submit(webhook_url=url)
            delivery = delivery_of(live, job, attempts=1)
            assert (tmp_path / f"{job['id']}.mp4").read_bytes() == live.download(job)
            live.http.post(f"/webhooks/deliveries/{delivery['id']}/replay")
            attempts = delivery_of(live, job, attempts=2)["attempts"]
            assert [attempt["status_code"] for attempt in attempts] == [204, 204]
        finally:
            example.terminate()
        assert example.stdout.read().count(f"job.succeeded {job['id']}") == 1


@pytest.mark.slow
def test_a_retry_outlives_the_api_and_secrets_stay_out_of_the_log(new_site, deployment, receiver):
    site = new_site(deployment, admin_key="open-sesame", webhook_allow=f"127.0.0.1:{receiver.port}")
    site.http.headers.update(bearer("open-sesame"))
    api = site.api().ready()
    receiver.answer = lambda _: reply(503)
    job = site.submit(webhook_url=f"{receiver.url}/?token=in-the-url")
    site.http.post(f"/jobs/{job['id']}/cancel")
    delivery_of(site, job, attempts=1)
    api.kill()

    receiver.answer = lambda _: reply()
    site.sql("UPDATE deliveries SET due_at = created_at")
    site.api().ready()
    until(lambda: delivery_of(site, job, attempts=2)["status"] == "delivered")
    secret = site.http.get("/webhooks/secret").json()["secret"]
    first, last = receiver.received[0], receiver.received[-1]
    assert Webhook(secret).verify(last.body, last.headers)["data"]["id"] == job["id"]
    assert first.headers["webhook-id"] == last.headers["webhook-id"]
    assert "answered 503" in site.logs()
    assert [word for word in ("open-sesame", "in-the-url", secret) if word in site.logs()] == []


@pytest.mark.slow
def test_keys_made_and_revoked_by_command_hold_at_once(new_site, deployment):
    site = new_site(deployment)
    site.api().ready()

    def keys(*arguments):
        command = site.run("keys", *arguments, "--json")
        assert command.exit_status() == 0, command.log
        return json.loads(command.log)

    site.submit()
    made = keys("create", "--tenant", "alice", "--max-queued", 1)
    refusal(site.http.get("/jobs"), 401)
    site.http.headers.update(bearer(made["key"]))
    assert site.submit()["tenant"] == "alice"
    refusal(site.http.post("/jobs", json=QUICK), 429)
    keys("revoke", made["id"])
    refusal(site.http.get("/jobs"), 401)
