"""Stats, metrics, draining and logs, as an operator meets them."""

import contextlib
import json
import shutil
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from reelq.jobs.auth import keys
from support.api import bearer, http_to, refusal
from support.proxy import TcpProxy
from support.queues import Queue
from support.service import HELD, QUICK, until


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]
    return {(s.name, s.labels.pop("pool"), *s.labels.values()): s.value for s in samples}


def test_an_autoscaler_sees_a_queue_that_has_no_worker(job_service):
    http = http_to(job_service)
    assert metrics(http)["reelq_jobs_queued", "default", "normal"] == 0
    http.post("/jobs", json=QUICK)
    for name in ("held", "live", "gone"):
        http.post("/batches", json={"name": name})
        rows = [QUICK | {"id": number} for number in range(3)]
        http.post(f"/batches/{name}/rows", json={"rows": rows}).raise_for_status()
    http.post("/batches/held/pause"), http.post("/batches/gone/cancel")
    found = metrics(http)
    assert found["reelq_jobs_queued", "default", "normal"] == 1
    assert found["reelq_jobs_queued", "default", "bulk"] == 3
    assert found["reelq_jobs_paused", "default", "bulk"] == 3
    assert found["reelq_oldest_wait_seconds", "default"] > 0
    assert found["reelq_replicas", "default", "idle"] == 0

    groups = http.get("/admin/stats?group_by=batch").json()["groups"]
    depths = {g["name"]: (g["depth"]["queued"], g["depth"]["paused"]) for g in groups}
    assert depths.items() >= {None: (1, 0), "held": (0, 3), "live": (3, 0)}.items()
    assert http.get("/admin/stats?group_by=batch&limit=1").json()["groups_left_out"] >= 2


@pytest.mark.parametrize("deployment", ["embedded"])
def test_a_bad_question_names_its_fault(job_service):
    http = http_to(job_service)
    for query, word in {
        "window=soon": "window",
        "window=99999999d": "too far back",
        "window=1h&since=2026-01-01": "not both",
        "since=2999-01-01": "in the past",
        "since=0001-01-01T00:00%2B14:00": "ten years",
        "group_by=colour": "'pool', 'layout', 'tenant' or 'batch'",
        "node_price=nan": "node_price",
        "tennant=ann": "no such parameter",
    }.items():
        assert word in refusal(http.get(f"/admin/stats?{query}"), 422), query
    refusal(http.post("/admin/workers/nobody/drain"), 404)


@pytest.mark.parametrize("deployment", ["embedded"])
def test_only_an_admin_gets_in_and_a_retry_stays_its_tenants(job_service):
    http = http_to(job_service)
    user = bearer(keys.create(job_service.db, "ann")[1])
    admin = bearer(keys.create(job_service.db, "ops", admin=True)[1])
    for path in ("/admin/stats", "/admin/workers", "/metrics"):
        statuses = [http.get(path, headers=headers).status_code for headers in ({}, user, admin)]
        assert statuses == [401, 403, 200], path
    assert [http.get("/dashboard", headers=headers).status_code for headers in ({}, user)] == [
        401,
        200,
    ]

    job = http.post("/jobs", json=QUICK, headers=user).json()
    retry = f"/admin/jobs/{job['id']}/retry"
    assert "is queued" in refusal(http.post(retry, headers=admin), 409)
    http.post(f"/jobs/{job['id']}/cancel", headers=user)
    refusal(http.post(retry, headers=user), 403)
    again, twice = (http.post(retry, headers=admin).json() for _ in range(2))
    assert (again["tenant"], again["request"]) == ("ann", job["request"])
    assert twice["id"] == again["id"] != job["id"]

    http.post(f"/jobs/{again['id']}/cancel", headers=user)
    third, twice = (http.post(retry, headers=admin).json() for _ in range(2))
    assert (third["status"], third["id"]) == ("queued", twice["id"])
    links = f"/dashboard/jobs/{job['id']}/links"
    assert http.get(links, headers=user).json()["retries"] == [again["id"], third["id"]]
    refusal(http.get(links), 401)
    refusal(http.get(links, headers=bearer(keys.create(job_service.db, "bob")[1])), 404)


def test_a_job_knows_its_row_and_a_batch_its_webhooks(queue):
    http, replica = http_to(queue.service), queue.join()
    row = QUICK | {"id": "left/1", "output_index": 3}
    for name in ("b", "B", "b2"):
        http.post("/batches", json={"name": name, "webhook_url": f"http://127.0.0.1:1/{name}"})
        http.post(f"/batches/{name}/rows", json={"rows": [row]}).raise_for_status()
        queue.complete(queue.claim(replica).ticket)
        http.post(f"/batches/{name}/close")
    (delivery,) = http.get("/webhooks/deliveries?batch=b").json()["data"]
    assert delivery["url"].endswith("/b")

    superseded = http.get("/batches/b/rows").json()["data"][0]["job_id"]
    http.post("/batches/b/rows", json={"rows": [row | {"seed": 3}]}).raise_for_status()
    for job_id in (superseded, http.get("/batches/b/rows").json()["data"][0]["job_id"]):
        links = http.get(f"/dashboard/jobs/{job_id}/links").json()
        assert (links["batch"], links["row_id"], links["output_index"]) == ("b", "left/1", 3)


def test_a_caller_without_a_key_is_not_told_where_the_database_or_the_storage_is(
    postgres, tmp_path
):
    proxy = TcpProxy(postgres.port)
    with proxy:
        queue = Queue(tmp_path, proxy.url_for(postgres.create_database()))
        keys.create(queue.db, "ann")
        http = http_to(queue.service, "wrong")
        shutil.rmtree(queue.store.location)
        assert str(tmp_path) not in refusal(http.get("/health"), 503, "storage_unavailable")
    with contextlib.closing(queue.service):
        for path in ("/health", "/health/ready", "/jobs", "/files/a?signature=b"):
            message = refusal(http.get(path), 503, "database_unavailable")
            assert "does not answer" in message and "127.0.0.1" not in message
        page = http.get("/dashboard")
        assert page.status_code == 503 and "<script" in page.text


@pytest.mark.slow
def test_a_drained_worker_finishes_its_job_and_the_bill_adds_up(new_site):
    site = new_site("cluster", log_format="json", node_price=3600)
    before_start = time.monotonic()
    process = site.start()
    ready = time.monotonic()

    def worker():
        (only,) = site.http.get("/admin/workers").json()["data"]
        return only

    first = site.running(site.submit(HELD))
    (held,) = worker()["replicas"][0]["jobs"]
    assert held["id"] == first["id"] and held["progress"]["step"] >= 1
    route = f"/admin/workers/{worker()['name']}"
    assert site.http.post(f"{route}/drain").json()["drain"] == "draining"
    second = site.submit()
    assert site.running(first, site.get(first)["progress"]["step"] + 2)
    site.http.post(f"/jobs/{first['id']}/cancel")
    until(lambda: worker()["drain"] == "drained" and worker()["replicas"][0]["state"] == "idle")
    assert site.get(second, wait=1.5)["status"] == "queued"
    assert "is drained" in refusal(site.http.get("/health"), 503)
    assert metrics(site.http)["reelq_replicas", "default", "drained"] == 1

    site.http.post(f"{route}/resume")
    second = site.succeeded(second)
    at_least = time.monotonic() - ready
    process.stop()
    found = site.http.get("/admin/stats?window=1h").json()
    assert at_least < found["gpu_seconds"]["total"] < time.monotonic() - before_start
    assert found["cost"] == pytest.approx(found["gpu_seconds"]["total"], abs=1e-3)
    assert found["gpu_seconds"]["succeeded"] == pytest.approx(second["gpu_seconds"], abs=1e-3)
    assert found["latency"]["total"]["p50"] == pytest.approx(second["timings"]["total"], rel=0.05)
    counters = metrics(site.http)
    assert counters["reelq_jobs_ended_total", "default", "cancelled"] == 1
    assert counters["reelq_stage_seconds_count", "default", "denoise"] == 1
    (attempt,) = site.http.get(f"/admin/jobs/{first['id']}/attempts").json()["data"]
    assert (attempt["outcome"], attempt["layout"]) == ("cancelled", "single")

    lines = [json.loads(line) for line in process.log.splitlines()]
    about = [line["message"] for line in lines if line.get("job_id") == second["id"]]
    assert [message.split()[0] for message in about] == ["attempt", "succeeded"]
