"""Release 1 itself writes a database, a store and an export, and today's code carries on."""

import hashlib
import json
import re

import pytest
from standardwebhooks import Webhook

from support.receiver import reply
from support.releases import RELEASE_1, checked_out, command, start
from support.samples import counting, image, video
from support.service import QUICK, SLOW, until

pytestmark = pytest.mark.slow

LONG = SLOW | {"size": "64x64", "num_frames": 9, "seed": 1}
CLIP = dict(prompt="A robot stacks boxes.", size="64x48", num_frames=9, seed=1)
MODES = [
    CLIP,
    CLIP | {"prompt": {"subject": "a robot"}, "negative_prompt": "blurry " * 100, "lossless": True},
    CLIP | {"num_frames": 1},
    CLIP | {"generate_sound": True},
    CLIP | {"num_inference_steps": 8, "speedup": "fp8"},
    CLIP | {"num_inference_steps": 20, "speedup": "cache"},
    CLIP | {"guidance_interval": [900, 1000], "schedule": "checkpoint"},
    CLIP | {"guidance_scale": 1, "num_frames": 10, "metadata": {"kept": [1, "é"]}},
]
# A link is signed afresh each time, and these others follow the state of the queue.
CHANGING = {"url", "url_expires_at", "queue_position", "eta_seconds"}


@pytest.fixture(scope="module")
def release_1(tmp_path_factory):
    """The setting that makes a command run release 1."""
    return checked_out(RELEASE_1, tmp_path_factory)


def assert_holds(new, old, path=()):
    """Today's answer may have more fields than release 1's."""
    if isinstance(old, dict):
        for name in old.keys() - CHANGING:
            assert_holds(new[name], old[name], (*path, name))
    else:
        assert new == old, path


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.mp4")}


def test_todays_code_opens_all_that_release_1_stored(new_site, deployment, release_1, receiver):
    site = new_site(deployment, fresh=True, lease_seconds=5, webhook_allow="127.0.0.1")
    old = start(site, **release_1)
    keys = [
        re.search(r"rq_\w+", command(site, "keys", "create", *flags, **release_1))[0]
        for flags in (["--admin"], ["--tenant", "ann", "--max-priority", "normal"])
    ]
    site.http.headers["Authorization"] = f"Bearer {keys[0]}"
    site.env |= {"REELQ_URL": site.url, "REELQ_API_KEY": keys[0]}
    secret = site.http.get("/webhooks/secret").json()["secret"]

    uploads = [
        site.http.post("/uploads", files={"file": content}).json()["id"]
        for content in (image(), video(counting(8)))
    ]
    requests = [*MODES, *(CLIP | {"input": upload} for upload in uploads), LONG]
    ended = [site.succeeded(site.submit(request)) for request in requests]
    receiver.answer = lambda received: reply(503)
    ended.append(site.succeeded(site.submit(webhook_url=receiver.url)))
    until(lambda: site.http.get("/webhooks/deliveries").json()["data"][0]["attempts"])

    manifest, dataset = site.folder / "rows.jsonl", site.folder / "dataset"
    rows = [{"id": n, "prompt": f"Robot {n}", "scene": "lab"} for n in range(3)]
    manifest.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    submit = "submit", manifest, "--size", "32x32", "--num-frames", 5, "--name"
    command(site, *submit, "done", **release_1)
    until(lambda: site.http.get("/batches/done").json()["completed_at"])
    command(site, "export", "done", dataset, "--include-flagged", **release_1)
    exported, usage = files_of(dataset), site.http.get("/admin/stats").json()["jobs"]

    site.http.post("/batches", json={"name": "paused"}), site.http.post("/batches/paused/pause")
    command(site, *submit, "paused", **release_1)
    half_run = site.running(site.submit(LONG))
    queued = [site.submit(requests[-2]), site.submit(QUICK, num_frames=6)]
    ended.append(site.http.post(f"/jobs/{site.submit()['id']}/cancel").json())
    assert site.get(half_run)["status"] == "running"
    for process in old:
        process.kill()

    receiver.answer, seen = lambda received: reply(), len(receiver.received)
    start(site)
    for job in ended:
        assert_holds(now := site.get(job), job)
        if job["output"]:
            clip = site.http.get(f"/jobs/{job['id']}/artifacts/video", follow_redirects=True)
            assert clip.headers["content-type"] == now["artifacts"]["video"]["content_type"]
            assert hashlib.sha256(clip.content).hexdigest() == job["output"]["sha256"]
    counted = site.http.get("/admin/stats").json()["jobs"]
    assert all(counted[outcome] >= count for outcome, count in usage.items())

    # Unfinished work ends with the bytes that release 1 made from the same requests.
    checksums = [job["output"]["sha256"] for job in ended[: len(requests)]]
    assert site.succeeded(half_run)["output"]["sha256"] == checksums[-1]
    assert site.succeeded(queued[0])["output"]["sha256"] == checksums[-2]
    assert site.succeeded(queued[1])["warnings"] == queued[1]["warnings"] != []
    again = [site.succeeded(site.submit(request)) for request in requests[:-1]]
    assert [job["output"]["sha256"] for job in again] == checksums[:-1]

    site.sql("UPDATE deliveries SET due_at = created_at WHERE status = 'pending'")
    delivered = receiver.wait_for(seen + 1)
    assert (
        Webhook(secret).verify(delivered.body, delivered.headers)["data"]["id"] == ended[-2]["id"]
    )

    paused = site.http.get("/batches/paused").json()
    assert (paused["status"], paused["counts"]["queued"]) == ("paused", 3)
    command(site, "batch", "resume", "paused", **release_1)
    until(lambda: site.http.get("/batches/paused").json()["completed_at"])

    jobs_before = site.sql("SELECT count(*) FROM jobs")
    for release in (release_1, {}):
        command(site, *submit, "done", **release)
        command(site, "export", "done", dataset, "--include-flagged", **release)
    assert site.sql("SELECT count(*) FROM jobs") == jobs_before
    assert files_of(dataset) == exported and len(exported) == 3

    as_ann = {"Authorization": f"Bearer {keys[1]}"}
    urgent = site.http.post("/jobs", json=QUICK | {"priority": "interactive"}, headers=as_ann)
    assert "above the limit of tenant ann" in urgent.text
