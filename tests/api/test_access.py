import re

import pytest
import sqlalchemy as sa

from reelq.jobs.auth import keys
from reelq.spec.errors import CannotServe
from reelq.spec.keys import Limits
from support.api import bearer, http_to, refusal, service_of
from support.service import QUICK
from support.service_fixtures import cluster_is_slow

embedded_only = pytest.mark.parametrize("deployment", ["embedded"])


def caller(service, tenant, **options):
    return http_to(service, keys.create(service.db, tenant, **options)[1])


@cluster_is_slow
def test_a_key_is_needed_from_the_first_one_on_even_after_it_is_revoked(job_service):
    http = http_to(job_service)
    assert http.get("/jobs", headers=bearer("anything")).status_code == 200

    key, secret = keys.create(job_service.db, "alice")
    missing = http.get("/jobs")
    assert "reelq keys create" in refusal(missing, 401, "unauthorized")
    assert missing.headers["WWW-Authenticate"] == "Bearer"
    refusal(http.get("/jobs", headers=bearer(secret[:-1])), 401)
    refusal(http.get("/jobs", headers={"Authorization": b"Bearer \xff"}), 401)
    assert http.get("/jobs", headers=bearer(secret)).status_code == 200

    keys.revoke(job_service.db, key.id)
    assert "revoked" in refusal(http.get("/jobs", headers=bearer(secret)), 401)
    refusal(http_to(job_service).get("/jobs"), 401)
    with job_service.db.connect() as connection:
        assert secret[3:] not in str(connection.execute(sa.select(keys.api_keys)).all())


@embedded_only
def test_every_documented_route_but_health_needs_a_key(job_service):
    keys.create(job_service.db, "alice")
    http = http_to(job_service)
    paths = http.get("/openapi.json").json()["paths"]
    open_to_all = {
        path
        for path, methods in paths.items()
        for method in methods
        if http.request(method, re.sub(r"\{.*?\}", "x", path)).status_code != 401
    }
    assert open_to_all == {"/health", "/health/live", "/health/ready"}


@cluster_is_slow
def test_a_tenant_sees_only_its_own_and_an_admin_everything(job_service):
    alice, bob = caller(job_service, "alice"), caller(job_service, "bob")
    admin = caller(job_service, "ops", admin=True)
    same = {"json": QUICK, "headers": {"Idempotency-Key": "same"}}
    hers, his = alice.post("/jobs", **same).json()["id"], bob.post("/jobs", **same).json()["id"]

    def listed(http, **query):
        return [job["id"] for job in http.get("/jobs", params=query).json()["data"]]

    assert (listed(alice), listed(bob), listed(admin)) == ([hers], [his], [his, hers])
    assert listed(admin, tenant="alice") == [hers]
    refusal(bob.get("/jobs?tenant=alice"), 403)
    for method, tail in [
        ("GET", ""),
        ("GET", "?wait=1"),
        ("GET", "/video"),
        ("GET", "/attempts"),
        ("POST", "/cancel"),
        ("DELETE", ""),
    ]:
        refusal(bob.request(method, f"/jobs/{hers}{tail}"), 404)
    assert admin.get(f"/jobs/{hers}").json()["status"] == "queued"


def test_a_tenants_limits_hold_across_its_keys_and_can_be_lifted(job_service):
    first = caller(job_service, "alice", max_queued=2, max_priority="normal")
    second = caller(job_service, "alice")
    urgent = QUICK | {"priority": "interactive"}
    assert '"normal"' in refusal(second.post("/jobs", json=urgent), 403, "forbidden")
    job = first.post("/jobs", json=QUICK).json()
    second.post("/jobs", json=QUICK).raise_for_status()
    full = first.post("/jobs", json=QUICK)
    assert "2 jobs" in refusal(full, 429, "queue_full")
    assert int(full.headers["Retry-After"]) > 0

    first.post(f"/jobs/{job['id']}/cancel")
    first.post("/jobs", json=QUICK).raise_for_status()
    keys.set_limits(job_service.db, "alice", Limits(max_queued=None, max_priority="interactive"))
    first.post("/jobs", json=urgent).raise_for_status()


@cluster_is_slow
def test_a_new_admin_key_in_the_settings_replaces_the_old_one(new_site, deployment):
    site = new_site(deployment)
    for secret in ("the first", "the first", "the second"):
        site.env["REELQ_ADMIN_KEY"] = secret
        with service_of(site) as service:
            http = http_to(service, host="0.0.0.0")
            assert http.get("/jobs?tenant=other", headers=bearer(secret)).status_code == 200
            old = http.get("/jobs", headers=bearer("the first"))
            assert old.status_code == (200 if secret == "the first" else 401)
    assert [bool(key.revoked_at) for key in keys.describe(site.db)] == [True, False]


@embedded_only
def test_a_keyless_server_binds_beyond_loopback_only_when_told_to(job_service):
    for host in ("0.0.0.0", "::", "node1"):
        with pytest.raises(CannotServe, match="--no-auth"):
            http_to(job_service, host=host)
    for options in ({"host": "localhost"}, {"host": "::1"}, {"host": "::", "no_auth": True}):
        assert http_to(job_service, **options).get("/jobs").status_code == 200


# Headers, then whether they pass on loopback and with --no-auth. The client dials nothing.
HEADERS = [
    ({"Host": "localhost:8000"}, True, True),
    ({"Host": "[::1]:8000"}, True, True),
    ({"Host": "video.example"}, True, True),
    ({"Origin": "http://127.0.0.1:8000"}, True, True),
    ({"Origin": "https://video.example"}, True, True),
    ({"Host": "192.0.2.7:8000"}, False, True),
    ({"Host": "reelq.svc.cluster.local"}, False, True),
    ({"Host": "other.example"}, False, False),
    ({"Host": "localhost.other.example", "Origin": "http://localhost.other.example"}, False, False),
    ({"Origin": "https://other.example"}, False, False),
    ({"Origin": "http://127.0.0.1:3000"}, False, False),
    ({"Origin": "null"}, False, False),
]


def test_a_keyless_server_refuses_foreign_hosts_and_origins(new_site):
    with service_of(new_site("embedded", public_url="https://video.example")) as service:
        local, trusting = http_to(service), http_to(service, host="0.0.0.0", no_auth=True)
        for headers, *expected in HEADERS:
            for http, passes in zip((local, trusting), expected, strict=True):
                answer = http.post("/jobs", json=QUICK, headers=headers)
                assert answer.status_code == (202 if passes else 403), headers
        foreign = {"Host": "other.example"}
        assert "REELQ_PUBLIC_URL" in refusal(local.get("/docs", headers=foreign), 403)
        _, secret = keys.create(service.db, "alice")
        assert local.get("/jobs", headers=foreign | bearer(secret)).status_code == 200
