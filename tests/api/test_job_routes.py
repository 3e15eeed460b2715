import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from unittest import mock

import httpx
import pytest

from reelq.api import public
from support.api import http_to, refusal, send_by_hand, serving
from support.service import QUICK, until
from support.service_fixtures import cluster_is_slow


@pytest.fixture
def http(job_service):
    return http_to(job_service)


def submit(http, **fields):
    return http.post("/jobs", json=QUICK | fields).raise_for_status().json()


@cluster_is_slow
def test_a_job_is_accepted_before_any_worker_has_started(http):
    metadata = {"z": [1, {"é": None}], "a": "<b>"}
    answer = http.post("/jobs", json=QUICK | {"metadata": metadata})
    job = answer.json()
    assert (answer.status_code, job["status"], job["queue_position"]) == (202, "queued", 1)
    assert isinstance(job["request"]["seed"], int)
    again = http.get(answer.headers["Location"]).json()
    assert again == job
    assert list(again["metadata"].items()) == list(metadata.items())
    assert datetime.fromisoformat(job["created_at"]).utcoffset().total_seconds() == 0


@pytest.mark.parametrize("deployment", ["embedded"])
def test_health_names_what_is_missing_while_the_api_is_live(http):
    assert http.get("/health/live").status_code == http.head("/health/live").status_code == 200
    for path in ("/health", "/v1/health"):
        assert "worker" in refusal(http.get(path), 503)


@pytest.mark.parametrize("deployment", ["cluster"])
def test_health_answers_while_the_database_is_frozen(http, postgres, monkeypatch):
    monkeypatch.setattr(public, "HEALTH_SECONDS", 0.2)
    postgres.freeze()
    try:
        assert "no answer" in refusal(http.get("/health"), 503)
        assert http.get("/health/live").status_code == 200
    finally:
        postgres.thaw()


def test_a_list_pages_through_every_job_and_filters(http):
    ids = [submit(http, priority="bulk" if n % 2 else "normal")["id"] for n in range(5)]
    http.post(f"/jobs/{ids[0]}/cancel").raise_for_status()

    def listed(**query):
        page = http.get("/jobs", params=query).raise_for_status().json()
        rest = listed(**query | {"cursor": page["next_cursor"]}) if page["next_cursor"] else []
        return [job["id"] for job in page["data"]] + rest

    assert listed(limit=2) == ids[::-1]
    assert listed(priority="bulk", limit=1) == [ids[3], ids[1]]
    assert listed(status="cancelled") == [ids[0]]
    assert listed(pool="other") == []


@cluster_is_slow
def test_a_queued_job_has_no_video_and_can_be_cancelled_and_deleted(http):
    path = f"/jobs/{submit(http)['id']}"
    assert http.get(path, params={"wait": 0.05}).json()["status"] == "queued"
    assert "?wait=" in refusal(http.get(f"{path}/video"), 409)
    for _ in range(2):
        assert http.post(f"{path}/cancel").json()["status"] == "cancelled"
    assert "cancelled" in refusal(http.get(f"{path}/video"), 409)
    assert http.delete(path).status_code == 204
    for method, tail in (("GET", ""), ("GET", "/video"), ("POST", "/cancel"), ("DELETE", "")):
        refusal(http.request(method, path + tail), 404, "not_found")


@cluster_is_slow
def test_racing_submissions_with_one_idempotency_key_make_one_job(live, request):
    headers = {"Idempotency-Key": request.node.name}
    with ThreadPoolExecutor(12) as pool:
        answers = list(
            pool.map(lambda _: live.http.post("/jobs", json=QUICK, headers=headers), range(12))
        )
    assert {answer.status_code for answer in answers} == {202}
    assert len({answer.json()["id"] for answer in answers}) == 1
    other = live.http.post("/jobs", json=QUICK | {"fps": 12}, headers=headers)
    assert answers[0].json()["id"] in refusal(other, 409, "idempotency_conflict")
    live.succeeded(answers[0].json())


@pytest.mark.parametrize("database", ["sqlite"])
def test_an_idempotency_key_tells_a_default_that_is_spelt_out_from_none(served):
    def send(key, **fields):
        return served.post("/jobs", json=QUICK | fields, headers={"Idempotency-Key": key})

    for name, value in {"speedup": "none", "negative_prompt": ""}.items():
        assert send(name).json()["id"] == send(name, fps=None).json()["id"]
        refusal(send(name, **{name: value}), 409, "idempotency_conflict")
    long = {"negative_prompt": "blurry " * 100}
    assert send("long", **long).json()["id"] == send("long", **long).json()["id"]


@cluster_is_slow
def test_a_clip_comes_whole_and_in_ranges_by_either_address(live):
    assert live.http.get("/v1/health").json() == {"status": "healthy"}
    job = live.get(live.submit(), wait=100)
    output, path = job["output"], f"/jobs/{job['id']}"
    assert datetime.fromisoformat(output["url_expires_at"]) > datetime.now(UTC)
    for url in (f"{live.url}{path}/video", output["url"]):
        whole = live.http.get(url, follow_redirects=True)
        assert whole.headers["Content-Type"] == "video/mp4"
        assert hashlib.sha256(whole.content).hexdigest() == output["sha256"]
        for asked, part in (("10-19", slice(10, 20)), ("-7", slice(-7, None))):
            ranged = live.http.get(url, headers={"Range": f"bytes={asked}"}, follow_redirects=True)
            assert (ranged.status_code, ranged.content) == (206, whole.content[part])
        beyond = {"Range": f"bytes={output['bytes'] + 1}-"}
        assert live.http.get(url, headers=beyond, follow_redirects=True).status_code == 416

    assert "succeeded" in refusal(live.http.post(f"{path}/cancel"), 409)
    live.http.delete(path).raise_for_status()
    assert live.http.get(output["url"]).status_code == 404


@cluster_is_slow
def test_a_link_opens_only_its_own_clip(live):
    first, second = (live.succeeded(live.submit())["output"]["url"] for _ in range(2))
    first, second = httpx.URL(first), httpx.URL(second)
    assert live.http.get(first.copy_with(query=second.query)).status_code == 403
    assert live.http.get(first.copy_with(query=None)).status_code == 403


@pytest.mark.parametrize("deployment", ["embedded"])
def test_a_folders_link_expires_and_cannot_be_prolonged(job_service, http):
    with mock.patch("time.time", return_value=1e9):
        url, _ = job_service.links.sign("jobs/00/clip.mp4")
    assert "expired" in refusal(http.get(url), 403)
    later = httpx.URL(url).copy_set_param("expires", 2**40)
    assert "signature" in refusal(http.get(str(later)), 403)


@pytest.mark.parametrize("deployment", ["embedded"])
def test_a_client_that_hangs_up_is_waited_for_no_longer(job_service):
    with serving(job_service) as http:
        with send_by_hand(http, f"GET /jobs/{submit(http)['id']}?wait=3600"):
            until(lambda: job_service.waiters.waiting)
        until(lambda: not job_service.waiters.waiting)


@pytest.mark.parametrize("deployment", ["embedded"])
def test_the_reference_page_needs_nothing_from_elsewhere(http):
    needed = re.findall(r'(?:src|href)="([^"]+)"', http.get("/docs").text)
    assert len(needed) >= 2
    for path in needed:
        assert path.startswith("docs/") and http.get(f"/{path}").status_code == 200
