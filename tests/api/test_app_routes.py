"""URL inputs, idempotency under /v1, the models' descriptions and the filters of a list."""

import base64
from datetime import timedelta, timezone

import numpy as np
import pytest

from reelq.jobs.db import tables
from reelq.jobs.queue import transitions
from reelq.spec.job import Failure
from reelq.spec.presets import PUBLISHED_MODELS
from support.api import answer_on, http_to, refusal, send_by_hand
from support.receiver import reply
from support.samples import image, video
from support.service import QUICK
from support.service_fixtures import cluster_is_slow

sqlite_only = pytest.mark.parametrize("database", ["sqlite"])


@pytest.fixture
def http(queue):
    return http_to(queue.service)


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


@sqlite_only
def test_urls_become_uploads_and_a_repeat_gives_the_same_job(http, receiver):
    clip = video()
    receiver.answer = lambda received: reply(200, clip)
    upload = http.post("/uploads", files={"file": clip}).json()["id"]
    request = QUICK | {"input": receiver.url, "controls": {"seg": {"input": data_url(clip)}}}
    first, again = (
        http.post("/jobs", json=request, headers={"Idempotency-Key": "a"}).json() for _ in range(2)
    )
    assert first["id"] == again["id"]
    assert first["request"]["input"] == first["request"]["controls"]["seg"]["input"] == upload


@sqlite_only
def test_a_data_url_may_be_longer_than_a_body_but_other_text_may_not(served):
    noise = image(np.random.default_rng(0).integers(0, 255, (1200, 1200, 3), np.uint8))
    request = QUICK | {"input": data_url(noise), "metadata": {"input": "data:,mine"}}
    job = served.post("/jobs", json=request).raise_for_status().json()
    assert served.get(f"/uploads/{job['request']['input']}").content == noise
    assert len(noise) > 4 << 20 and job["metadata"] == {"input": "data:,mine"}
    refusal(served.post("/jobs", json=request | {"action": [[0]] * 1_200_000}), 413)
    start = b'{"prompt": "' + b"a" * (4 << 20)
    unfinished = send_by_hand(served, "POST /jobs", "Content-Length: 30000000", body=start)
    refusal(answer_on(unfinished), 413)


@sqlite_only
def test_a_bad_url_or_request_is_named_and_queues_nothing(http, queue, receiver):
    def refused(**fields):
        return refusal(http.post("/jobs", json=QUICK | fields), 422)

    receiver.answer = lambda received: reply(404)
    assert refused(input=receiver.url, size="7x7").startswith("size") and not receiver.received
    assert refused(input=receiver.url) == "input: The URL answered 404; check it"
    assert refused(input=data_url(b"text")).startswith("input: ")
    assert "base64" in refused(controls={"seg": {"input": "data:;base64,a"}})
    assert "POST /uploads" in refused(input="start.png")
    assert queue.sql("SELECT id FROM jobs") == []


@cluster_is_slow
def test_an_idempotency_key_makes_one_job_under_v1(live, request):
    def twice(path, **body):
        headers = {"Idempotency-Key": f"{request.node.name} {path}"}
        first, again = (live.http.post(path, headers=headers, **body) for _ in range(2))
        [(kind, fields)] = body.items()
        other = live.http.post(path, headers=headers, **{kind: fields | {"prompt": "Another"}})
        assert (other.status_code, other.json()["error"]["code"]) == (409, "idempotency_conflict")
        return first.raise_for_status(), again.raise_for_status()

    first, again = twice("/v1/videos", data=QUICK)
    assert first.json()["id"] == again.json()["id"]
    first, again = twice("/v1/videos/sync", data=QUICK)
    assert first.headers["X-Request-Id"] == again.headers["X-Request-Id"]
    first, again = twice("/v1/images/generations", json={"prompt": "A", "size": "32x32", "n": 2})
    assert first.json()["data"] == again.json()["data"]
    assert len({picture["b64_json"] for picture in first.json()["data"]}) == 2


@sqlite_only
def test_each_pools_model_is_described_and_found_by_its_id(http, queue):
    assert http.get("/models").json() == {"data": []}
    queue.join()
    queue.join("e", ("edge",), PUBLISHED_MODELS["nvidia/Cosmos3-Edge"])
    tiny, edge = http.get("/models").json()["data"]
    assert (tiny["pool"], tiny["replicas"], tiny["defaults"]["size"]) == ("default", 1, "64x64")
    assert set(tiny["modes"]) - set(edge["modes"]) == {"sound", "transfer"}
    assert "policy" in edge["modes"] and "av" in edge["domains"]
    assert http.get("/v1/models/nvidia/Cosmos3-Edge").json()["id"] == edge["model"]
    assert http.get("/v1/models/nvidia%2FCosmos3-Edge").status_code == 200
    assert http.get("/v1/models/nvidia/Other").status_code == 404


def test_a_list_filters_by_time_and_error_code(http, queue):
    replica, jobs = queue.join(), [queue.submit() for _ in range(4)]
    for code in ("invalid_clip", "out_of_memory", "invalid_clip"):
        transitions.fail(
            queue.db, queue.claim(replica).ticket, Failure(code=code, message=""), 0, None
        )
    start = jobs[0].created_at
    for number, job in enumerate(jobs):
        moved = tables.jobs.update().filter_by(id=job.id)
        with queue.db.connect() as connection:
            connection.execute(moved.values(created_at=start + timedelta(hours=number)))

    def listed(**query):
        page = http.get("/jobs", params={"limit": 1} | query).raise_for_status().json()
        rest = listed(**query | {"cursor": page["next_cursor"]}) if page["next_cursor"] else []
        return [[job.id for job in jobs].index(job["id"]) for job in page["data"]] + rest

    def hour(number):
        return (
            (start + timedelta(hours=number)).astimezone(timezone(timedelta(hours=5))).isoformat()
        )

    assert listed(error_code="invalid_clip") == [2, 0]
    assert listed(error_code="invalid_clip", status="queued") == []
    assert listed(created_after=hour(1), created_before=hour(3)) == [2, 1]
    assert listed(created_after=hour(1), error_code="invalid_clip", pool="default") == [2]
    for bad in ("yesterday", "2026-01-01T00:00", "0001-01-01T00:00+05:00"):
        assert "created_after" in refusal(http.get("/jobs", params={"created_after": bad}), 422)


@sqlite_only
def test_a_paused_batchs_jobs_say_so_and_have_no_position(http, queue):
    queue.join()
    http.post("/batches", json={"name": "b"}).raise_for_status()
    rows = {"rows": [{"id": "a", "prompt": "A"}]}
    expiring = http.post("/batches/b/rows", json=rows | {"defaults": {"expires_after": 5}})
    assert "expires_after" in expiring.text
    http.post("/batches/b/rows", json=rows).raise_for_status()
    for verb, paused, position in (("pause", True, None), ("resume", False, 1)):
        http.post(f"/batches/b/{verb}").raise_for_status()
        [job] = http.get("/jobs").json()["data"]
        assert (job["paused"], job["queue_position"], job["eta_seconds"]) == (
            paused,
            position,
            None,
        )
