"""Keys over HTTP and from the command line, keys that only read, and keys that expire."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.testclient import WebSocketDenialResponse

from reelq.api import dependencies
from reelq.jobs.auth import keys
from reelq.spec.job import Tenant
from support.api import bearer, http_to, refusal
from support.service import QUICK, until

sqlite_only = pytest.mark.parametrize("database", ["sqlite"])


@pytest.fixture(autouse=True)
def _no_cache(monkeypatch):
    monkeypatch.setattr(keys, "TRUST_SECONDS", 0)


@sqlite_only
def test_a_keyless_server_manages_no_keys_and_no_local_queue_is_started(
    queue, served, cli, tmp_path
):
    for command in (["create"], ["list"], ["revoke", "key_1"], ["limit", "--tenant", "default"]):
        assert "has no keys" in cli("keys", *command, status=1).err
    refusal(served.patch("/admin/tenants/default", json={}), 403)
    assert keys.describe(queue.db) == [] and list(tmp_path.iterdir()) == []
    cli("keys", "create", "--data-dir", queue.settings.data_dir)
    assert len(keys.describe(queue.db)) == 1


def test_an_admin_manages_keys_and_limits_through_the_url(queue, served, cli, monkeypatch):
    monkeypatch.setenv("REELQ_API_KEY", keys.create(queue.db, "ops", admin=True)[1])
    limits = "--max-queued", 5, "--max-priority", "normal", "--max-gpu-hours", 0
    secret = cli("keys", "create", "--tenant", "ann", "--expires", "30d", *limits).out.strip()
    over = served.post("/jobs", json=QUICK, headers=bearer(secret))
    assert "budget is 0" in refusal(over, 403, "budget_exhausted")
    assert "0, with a budget of 0" in cli("usage", "--api-key", secret).out
    assert "needs an admin key" in cli("keys", "list", "--api-key", secret, status=1).err
    assert "another tenant" in cli("usage", "--api-key", secret, "--tenant", "ops", status=1).err
    assert json.loads(cli("usage", "--tenant", "ann", "--json").out)["max_queued"] == 5

    cli("keys", "limit", "--tenant", "ann", "--max-queued", 9)
    assert keys.find_tenant(queue.db, "ann") == Tenant("ann", 9, "normal", 0)
    changed = served.patch(
        "/admin/tenants/ann", json={"max_gpu_hours": 2.5}, headers=bearer(secret)
    )
    refusal(changed, 403)
    assert "may queue 9 jobs" in cli("keys", "limit", "--tenant", "ann", "--max-gpu-hours", 500).out
    assert keys.find_tenant(queue.db, "ann") == Tenant("ann", 9, "normal", 500)
    cli("keys", "limit", "--tenant", "ann", "--max-gpu-hours", "none", "--max-queued", "none")
    assert keys.find_tenant(queue.db, "ann") == Tenant("ann", None, "normal", None)
    assert served.post("/jobs", json=QUICK, headers=bearer(secret)).status_code == 202

    assert "no tenant" in cli("keys", "limit", "--tenant", "nobody", status=1).err
    assert "in the future" in cli("keys", "create", "--expires", "2020-01-01", status=1).err
    for flags in (["--expires", "soon"], ["--max-queued", "0"], ["--max-gpu-hours", "nan"]):
        cli("keys", "create", *flags, status=2)
    cli("keys", "revoke", secret)
    assert "revoked" in refusal(served.get("/jobs", headers=bearer(secret)), 401)
    listing = cli("keys", "list", "--json").out
    assert [key["tenant"] for key in json.loads(listing)] == ["ops", "ann"]
    assert secret not in listing


@sqlite_only
def test_a_patch_keeps_the_limits_that_it_leaves_out(queue):
    http = http_to(queue.service, keys.create(queue.db, "ops", admin=True, max_queued=3)[1])
    changed = http.patch("/admin/tenants/ops", json={"max_gpu_hours": 2.5}).json()
    assert Tenant(**changed) == Tenant("ops", 3, "interactive", 2.5)
    assert "max_hours" in refusal(http.patch("/admin/tenants/ops", json={"max_hours": 1}), 422)


@sqlite_only
@pytest.mark.parametrize("job_ends", [True, False])
def test_a_wait_ends_with_its_key(queue, served, monkeypatch, job_ends):
    monkeypatch.setattr(dependencies, "RECHECK_SECONDS", 600 if job_ends else 0.05)
    (key, secret), replica = keys.create(queue.db, "ann"), queue.join()
    job = queue.submit("ann")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(served.get, f"/jobs/{job.id}?wait=600", headers=bearer(secret))
        until(lambda: queue.service.waiters.waiting)
        keys.revoke(queue.db, key.id)
        if job_ends:
            queue.run_next(replica)
        assert "revoked" in refusal(waiting.result(), 401)


def test_a_key_ends_when_it_expires(queue):
    key, secret = keys.create(queue.db, "ann", expires_at="2999-01-01T00:00:00+02:00")
    assert key.expires_at.isoformat() == "2998-12-31T22:00:00+00:00"
    http = http_to(queue.service, secret)
    assert http.get("/jobs").status_code == 200
    queue.sql("UPDATE api_keys SET expires_at = created_at")
    assert "expired at" in refusal(http.get("/jobs"), 401)


@sqlite_only
def test_a_read_only_key_changes_nothing_and_reads_no_secret(new_queue):
    queue, hook = new_queue(webhook_allow="127.0.0.1"), 'http://user:TOKEN@127.0.0.1:9/"TOKEN'
    owner = bearer(keys.create(queue.db, "ann")[1])
    http = http_to(queue.service, keys.create(queue.db, "ann", admin=True, read_only=True)[1])
    metadata = {"note": '"webhook_url":"kept"'}
    fields = {"webhook_url": hook, "metadata": metadata}
    job = http.post("/jobs", json=QUICK | fields, headers=owner).json()["id"]
    http.post(f"/jobs/{job}/cancel", headers=owner)
    http.post("/batches", json={"name": "night", "webhook_url": hook}, headers=owner)
    delivery = http.get("/webhooks/deliveries").json()["data"][0]["id"]
    secret = http.get("/webhooks/secret", headers=owner).json()["secret"]

    hidden = set()
    for route, methods in http.get("/openapi.json").json()["paths"].items():
        path = re.sub(
            r"\{.*?\}", "night", route.replace("{job_id}", job).replace("{delivery_id}", delivery)
        )
        for method in methods.keys() - {"get"}:
            answer = http.request(method, path)
            if route.endswith("/hold"):  # An export needs this, and it changes no job.
                assert answer.status_code == 204
                continue
            assert answer.status_code == 403 and "read-only" in answer.text, path
        if "get" in methods:
            text = http.get(path).text
            assert "TOKEN" not in text and secret not in text, path
            hidden |= {route} if "(hidden)" in text else set()
    assert hidden >= {"/jobs", "/jobs/{job_id}", "/webhooks/deliveries"}
    assert http.get(f"/jobs/{job}").json()["metadata"] == metadata
    assert http.get(f"/jobs/{job}", headers=owner).json()["request"]["webhook_url"] == hook
    assert http.get("/metrics").status_code == 200
    with pytest.raises(WebSocketDenialResponse) as denied, http.websocket_connect("/"):
        pass
    assert "read-only" in denied.value.text
