"""The /batches routes as a script uses them."""

import pytest

from reelq.jobs.auth import keys
from support.api import bearer, http_to, refusal
from support.batches import rows

pytestmark = pytest.mark.parametrize("database", ["postgres"])


@pytest.fixture
def http(queue):
    queue.join()
    return http_to(queue.service)


def test_a_script_can_open_fill_close_and_page(http):
    assert [http.post("/batches", json={"name": "b"}).status_code for _ in range(2)] == [201, 200]
    taken = http.post("/batches/b/rows", json={"rows": rows(5), "defaults": {"fps": 12}})
    assert taken.json() == {"added": 5, "changed": 0, "unchanged": 0}
    assert http.post("/batches/b/close").json()["closed"]
    first = http.get("/batches/b/rows", params={"limit": 3}).json()
    rest = http.get("/batches/b/rows", params={"cursor": first["next_cursor"]}).json()
    assert [row["id"] for row in first["data"] + rest["data"]] == list("01234")
    assert rest["next_cursor"] is None and rest["data"][0]["job"]["request"]["fps"] == 12
    http.post(f"/jobs/{rest['data'][0]['job']['id']}/cancel")
    ended = http.get("/batches/b/rows?status=failed&status=cancelled").json()["data"]
    assert [(row["id"], row["reason"]["code"]) for row in ended] == [("3", "cancelled")]

    http.post("/batches", json={"name": "c"})
    page = http.get("/batches", params={"limit": 1}).json()
    older = http.get("/batches", params={"cursor": page["next_cursor"]}).json()
    assert [batch["name"] for batch in page["data"] + older["data"]] == ["c", "b"]


def test_bad_calls_say_what_is_wrong(http):
    http.post("/batches", json={"name": "b"})
    assert "name" in refusal(http.post("/batches", json={"name": "../b"}), 422)
    assert "not served" in refusal(http.post("/batches", json={"name": "c", "model": "x"}), 422)
    assert "another name" in refusal(http.post("/batches", json={"name": "b", "model": "x"}), 409)
    hook = {"name": "c", "webhook_url": "ftp://example.com"}
    assert "webhook_url" in refusal(http.post("/batches", json=hook), 422)
    assert "line 1" in refusal(http.post("/batches/b/rows", content=b'{"rows": ['), 422)
    assert "1000" in refusal(http.post("/batches/b/rows", json={"rows": rows(1001)}), 422)
    refusal(http.post("/batches/b/rows", content=b" " * (5 << 20)), 413)
    refusal(http.post("/batches/c/rows", json={"rows": []}), 404)
    refusal(http.get("/batches/b/rows", params={"cursor": "x"}), 422)
    refusal(http.get("/batches/b%00"), 404)
    flags = {"name": "b", "flags": {"defaults": {"fps": 0}}}
    assert "fps" in refusal(http.post("/batches", json=flags), 422)
    assert "600" in refusal(http.post("/batches/b/hold?seconds=601"), 422)


def test_a_tenant_has_its_own_names_and_an_admin_reaches_them(queue):
    alice, bob = (bearer(keys.create(queue.db, name)[1]) for name in ("alice", "bob"))
    admin = bearer(keys.create(queue.db, "root", admin=True)[1])
    http = http_to(queue.service)
    http.post("/batches", json={"name": "b"}, headers=alice)
    http.post("/batches/b/rows", json={"rows": rows(2)}, headers=alice)
    refusal(http.get("/batches"), 401)
    assert http.get("/batches", headers=bob).json()["data"] == []
    reading = [("GET", path) for path in ("", "/rows", "/flags")]
    for method, path in [*reading, *(("POST", path) for path in ("/cancel", "/retry", "/hold"))]:
        refusal(http.request(method, f"/batches/b{path}", headers=bob), 404)
        refusal(http.request(method, f"/batches/b{path}?tenant=alice", headers=bob), 403)
    http.post("/batches", json={"name": "b"}, headers=bob)
    assert http.post("/batches/b/rows", json={"rows": rows(1)}, headers=bob).json()["added"] == 1
    paused = http.post("/batches/b/pause?tenant=alice", headers=admin).json()
    assert (paused["tenant"], paused["status"], paused["rows"]) == ("alice", "paused", 2)
    assert len(http.get("/batches", headers=admin).json()["data"]) == 2


def test_an_admin_makes_and_fills_another_tenants_batch(queue):
    http = http_to(queue.service, keys.create(queue.db, "ops", admin=True)[1])
    assert http.post("/batches?tenant=ann", json={"name": "b"}).json()["tenant"] == "ann"
    assert http.post("/batches/b/rows?tenant=ann", json={"rows": rows(2)}).json()["added"] == 2
    assert queue.sql("SELECT DISTINCT tenant FROM jobs") == [("ann",)]


def test_a_read_only_key_sees_links_and_the_users_own_values(queue):
    metadata = {"webhook_url": "mine", "url": "mine too", "request": {"webhook_url": "also mine"}}
    owner = bearer(keys.create(queue.db, "ann")[1])
    http = http_to(queue.service, keys.create(queue.db, "ann", read_only=True)[1])
    http.post("/batches", json={"name": "webhooks"}, headers=owner)
    http.post("/batches/webhooks/rows", json={"rows": rows(1, metadata=metadata)}, headers=owner)
    queue.run_next(queue.join())
    [row] = http.get("/batches/webhooks/rows").json()["data"]
    assert row["job"]["metadata"] == row["job"]["request"]["metadata"] == metadata
    assert row["job"]["output"]["url"].startswith("http")


def test_a_filter_compares_numbers_and_switches_as_a_person_would(bench):
    values = [1, 1.0, "1.00", "10", 1.5, "1.50", "TRUE", True, 0, "0.0", "100"]
    bench.add([row | {"metadata": {"v": values[row["id"]]}} for row in rows(len(values))])
    expected = {"1": [0, 1, 2], "1.0": [0, 1, 2], "10": [3], "1.5": [4, 5], "true": [6, 7]}
    for value, numbers in (expected | {"0": [8, 9], "7": []}).items():
        assert [row.number for row in bench.rows(where=[f"v={value}"])] == numbers, value
