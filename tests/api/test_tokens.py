"""Tokens and CORS: what a page on another origin may do."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from reelq.jobs.auth import keys, tokens
from reelq.jobs.settings import load_settings
from reelq.spec.errors import CannotServe
from reelq.spec.job import Tenant
from reelq.spec.request import JobRequest
from support.api import bearer, http_to, refusal
from support.samples import counting, image
from support.service import QUICK

PAGE = "https://app.example.com"
sqlite_only = pytest.mark.parametrize("database", ["sqlite"])


@pytest.fixture(autouse=True)
def no_pause_after_a_change_of_keys(monkeypatch):
    monkeypatch.setattr(keys, "TRUST_SECONDS", 0)


@pytest.fixture
def owner(queue):
    queue.join()
    return http_to(queue.service, keys.create(queue.db, "shop")[1])


def token_of(owner, **fields):
    """Return the headers of a new token."""
    fields = fields if "job_id" in fields else {"max_jobs": 2, "max_gpu_seconds": 100} | fields
    return bearer(owner.post("/tokens", json=fields).raise_for_status().json()["token"])


def submit(http, headers=None, **fields):
    return http.post("/jobs", json=QUICK | fields, headers=headers)


def test_racing_submissions_get_just_the_tokens_number_of_jobs(owner, queue):
    token = token_of(owner, max_jobs=3)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: submit(owner, token), range(8)))
    assert sorted(answer.status_code for answer in answers) == [202] * 3 + [403] * 5
    assert queue.sql("SELECT tenant FROM jobs") == [("shop",)] * 3
    for job in owner.get("/jobs").json()["data"]:
        owner.delete(f"/jobs/{job['id']}")
    refusal(submit(owner, token), 403, "token_exhausted")


@sqlite_only
def test_the_cost_cap_is_for_all_jobs_together_and_a_refusal_or_repeat_is_free(owner):
    [cost] = owner.post("/batches/estimate", json={"requests": [QUICK]}).json()["data"]
    token = token_of(owner, max_jobs=9, max_gpu_seconds=2.5 * cost["gpu_seconds"])
    assert "smaller" in refusal(submit(owner, token, size="720p"), 403, "token_exhausted")
    refusal(submit(owner, token, size="7x7"), 422)
    once = token | {"Idempotency-Key": "click"}
    assert submit(owner, once).json()["id"] == submit(owner, once).json()["id"]
    assert submit(owner, token).status_code == 202
    refusal(submit(owner, token), 403, "token_exhausted")
    assert submit(owner, once).status_code == 202


@sqlite_only
def test_a_token_reaches_only_its_own_jobs(owner, queue):
    same = {"Idempotency-Key": "same"}
    hooked = JobRequest(**QUICK, webhook_url="http://127.0.0.1:9/secret")
    other = queue.service.submit(hooked, Tenant("shop"), idempotency_key="same").id
    submitter = token_of(owner)
    own = submit(owner, submitter | same).json()["id"]
    viewer = token_of(owner, job_id=other)
    assert "secret" not in owner.get(f"/jobs/{other}", headers=viewer).raise_for_status().text
    for token, mine, foreign in ((submitter, own, other), (viewer, other, own)):
        for tail in ("/cancel", "", "/video", "/artifacts/poster", "/events"):
            method = "POST" if tail == "/cancel" else "GET"
            refusal(owner.request(method, f"/jobs/{foreign}{tail}", headers=token), 404)
            answer = owner.request(method, f"/jobs/{mine}{tail}", headers=token)
            assert answer.status_code in (200, 409) and "secret" not in answer.text
    refusal(submit(owner, viewer), 403)
    refusal(owner.post("/uploads", files={"file": image()}, headers=viewer), 403)


@sqlite_only
def test_an_admins_token_opens_no_other_route(queue):
    admin = http_to(queue.service, keys.create(queue.db, "ops", admin=True)[1])
    token = token_of(admin)
    opened = {
        f"{method.upper()} {path}"
        for path, methods in admin.get("/openapi.json").json()["paths"].items()
        for method in methods
        if not path.startswith("/health")
        and admin.request(method, re.sub(r"\{.*?\}", "x", path), headers=token).status_code != 403
    }
    of_job = ("", "/events", "/video", "/artifacts/{name}")
    assert opened == {f"GET /jobs/{{job_id}}{tail}" for tail in of_job} | {
        *("POST /jobs", "POST /jobs/{job_id}/cancel", "POST /uploads", "GET /models")
    }
    theirs = queue.submit("shop").id
    refusal(admin.get(f"/jobs/{theirs}", headers=token), 404)
    assert admin.get(f"/jobs/{theirs}", headers=token_of(admin, job_id=theirs)).status_code == 200


@sqlite_only
def test_a_token_sets_no_webhook_priority_or_url_and_keeps_the_guardrails(owner, queue, receiver):
    token = token_of(owner)
    for fields in (
        {"webhook_url": receiver.url},
        {"priority": "interactive"},
        {"priority": "bulk"},
        {"guardrails": False},
        {"input": receiver.url},
        {"controls": {"depth": {"input": receiver.url}}},
    ):
        assert "token" in refusal(submit(owner, token, **fields), 403, "forbidden")
    refusal(owner.post("/uploads", data={"url": receiver.url}, headers=token), 403)
    assert (receiver.received, queue.sql("SELECT id FROM jobs")) == ([], [])


@sqlite_only
def test_a_tokens_uploads_are_counted_unless_the_tenant_has_the_file(owner, queue):
    token, (first, second) = token_of(owner), map(image, counting(2))
    queue.sql("UPDATE tokens SET uploads_left = 1")
    for _ in range(2):
        upload = owner.post("/uploads", files={"file": first}, headers=token).raise_for_status()
    refusal(owner.post("/uploads", files={"file": second}, headers=token), 403, "token_exhausted")
    assert submit(owner, token, input=upload.json()["id"]).status_code == 202


@sqlite_only
def test_a_token_of_a_tenant_that_may_only_use_bulk_submits_at_bulk(queue):
    owner = http_to(queue.service, keys.create(queue.db, "lab", max_priority="bulk")[1])
    assert submit(owner, token_of(owner)).json()["priority"] == "bulk"


def test_a_token_ends_with_its_time_or_its_key_and_is_not_stored(owner, queue):
    late = token_of(owner)
    queue.sql("UPDATE tokens SET expires_at = (SELECT created_at FROM api_keys)")
    assert "expired" in refusal(owner.get("/models", headers=late), 401)
    token = token_of(owner)
    assert token["Authorization"][-40:] not in str(queue.sql("SELECT * FROM tokens"))
    assert owner.get("/models", headers=token).status_code == 200
    keys.revoke(queue.db, keys.describe(queue.db)[0].id)
    assert "key" in refusal(owner.get("/models", headers=token), 401)


@sqlite_only
def test_only_long_expired_tokens_are_forgotten(owner, queue, monkeypatch):
    token_of(owner, expires_in=60), token_of(owner)
    assert tokens.forget_expired(queue.db) == 0
    monkeypatch.setattr(tokens, "KEPT_SECONDS", -600)
    assert tokens.forget_expired(queue.db) == 1


@sqlite_only
def test_a_keyless_servers_token_has_its_limits_and_ends_at_the_first_key(queue):
    http = http_to(queue.service)
    token = token_of(http)
    refusal(http.get("/jobs", headers=token), 403)
    assert submit(http, token).status_code == 202
    keys.create(queue.db, "shop")
    refusal(submit(http, token), 401)


@sqlite_only
def test_a_token_is_for_one_job_or_has_both_caps(owner):
    job_id = submit(owner).json()["id"]
    for fields in ({}, {"max_jobs": 1}, {"max_gpu_seconds": 1}, {"job_id": job_id, "max_jobs": 1}):
        assert "either" in refusal(owner.post("/tokens", json=fields), 422)
    refusal(owner.post("/tokens", json={"job_id": "job_none"}), 404)


@sqlite_only
def test_only_listed_origins_may_call_and_they_can_read_refusals(new_queue):
    http = http_to(new_queue(cors_origins="HTTPS://app.example.com:443/, http://a.test:81").service)
    asking = {"Access-Control-Request-Method": "POST"}
    asking |= {"Access-Control-Request-Headers": "authorization,idempotency-key"}
    allowed = http.options("/jobs", headers=asking | {"Origin": PAGE}).raise_for_status().headers
    assert "authorization" in allowed["Access-Control-Allow-Headers"]
    refused = submit(http, {"Origin": PAGE}, size="7x7")
    assert (refused.status_code, refused.headers["Access-Control-Allow-Origin"]) == (422, PAGE)
    foreign = submit(http, {"Origin": "https://example.com"})
    assert "REELQ_CORS_ORIGINS" in refusal(foreign, 403)
    assert "Access-Control-Allow-Origin" not in foreign.headers
    refusal(submit(http, {"Origin": PAGE, "Host": "rebound.example.com"}), 403)


@sqlite_only
def test_every_origin_is_allowed_only_with_keys(new_queue):
    queue = new_queue(cors_origins="*")
    with pytest.raises(CannotServe, match="any web page"):
        http_to(queue.service)
    keys.create(queue.db, "shop")
    answer = http_to(queue.service).get("/jobs", headers={"Origin": PAGE})
    assert (answer.status_code, answer.headers["Access-Control-Allow-Origin"]) == (401, "*")


@sqlite_only
@pytest.mark.parametrize("origin", ["app.example.com", f"{PAGE}/app", "https://*.a.test", "null"])
def test_an_origin_that_no_browser_would_match_is_refused(origin, database):
    with pytest.raises(CannotServe, match="REELQ_CORS_ORIGINS should list origins"):
        load_settings(cors_origins=origin)
