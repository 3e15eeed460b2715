"""What release 2 stored keeps its look under today's other defaults."""

import json

import pytest

from support.actions import pixels
from support.releases import RELEASE_2, checked_out
from support.samples import image
from support.service import SLOW, until
from support.transfer import lossless

pytestmark = pytest.mark.slow

CLIP = dict(prompt="A wet street.", size="48x32", num_inference_steps=2, seed=1)
CHUNKED = CLIP | dict(num_video_frames_per_chunk=9)


@pytest.fixture(scope="module")
def release_2(tmp_path_factory):
    return checked_out(RELEASE_2, tmp_path_factory)


def changed_requests(site):
    """A request for each default that has changed. Today's release takes all but the last three."""

    def upload(content):
        return site.http.post("/uploads", files={"file": content}).json()["id"]

    slow, fast = (upload(lossless(pixels(count, 48, 32, count), count)) for count in (12, 36))
    short, tall = upload(lossless(pixels(6, 48, 32), 12)), upload(image(pixels(1, 32, 64)[0]))
    acting = CLIP | dict(size=None, domain_name="pusht", action_chunk_size=4, num_chunks=1)
    return [
        CHUNKED | dict(controls={"depth": {"input": slow}}, guidance_interval=[900, 1000]),
        CHUNKED | dict(controls={"blur": {"preset": "low"}}, input=slow, control_guidance=1),
        CHUNKED | dict(controls={"depth": {"input": slow}, "seg": {"input": fast}}),
        CHUNKED | dict(controls={"wsm": {"input": slow}}),
        CHUNKED | dict(num_frames=17),
        CLIP | dict(input=fast),
        CLIP | dict(input=tall, size="256p", num_frames=5),
        CLIP | dict(prompt="word " * 4200),
        CLIP | dict(system_prompt="Be brief."),
        acting | dict(action_mode="inverse_dynamics", input=slow),
        acting | dict(action_mode="forward_dynamics", input=tall, action=[[256, 300]] * 4),
        CHUNKED | dict(controls={"depth": {"input": slow}, "seg": {"input": short}}),
        CLIP | dict(guardrails=True, sound_duration=1),
    ]


def checksum(site, job):
    return site.succeeded(job)["output"]["sha256"]


def test_jobs_keep_their_look_and_are_made_again(new_site, deployment, release_2):
    site = new_site(deployment, fresh=True, lease_seconds=5, checkpoint_seconds=0)
    if site.servers:
        assert site.run("migrate", **release_2).exit_status() == 0
    old = site.serve(**release_2).ready()
    requests = changed_requests(site)
    transfer = requests[1] | SLOW | dict(size="48x32", num_frames=12, control_guidance=2)
    made = [site.succeeded(site.submit(request)) for request in (*requests, transfer)]
    *expected, unbroken = (job["output"]["sha256"] for job in made)
    half_run = site.submit(transfer)
    until(lambda: site.get(half_run)["progress"]["step"] > 5 and site.sql("SELECT 1 FROM states"))
    old.freeze()
    old.kill()
    api = site.run("api", "--port", site.port, **release_2).ready()
    queued = [site.submit(request) for request in requests]
    assert site.get(half_run)["status"] != "succeeded"
    if site.servers:
        refused = site.run("migrate")
        assert refused.exit_status() == 1 and "Stop every worker and API first" in refused.log
    api.stop()

    assert site.run("migrate").exit_status() == 0
    site.serve().ready()
    assert checksum(site, half_run) == unbroken
    assert site.get(half_run)["provenance"]["resumed_at_step"] > 0
    assert [checksum(site, job) for job in queued] == expected
    for request in requests:  # These depth controls are in colour, which now needs a format.
        if depth := request.get("controls", {}).get("depth"):
            depth["format"] = "levels"
    for request, earlier in zip(requests[:-3], expected, strict=False):
        assert checksum(site, site.submit(request)) != earlier, request
    for request in requests[-3:]:
        assert site.http.post("/jobs", json=request).status_code == 422

    for job in made[:-1]:
        (record := site.folder / "job.json").write_text(json.dumps(job))
        again = site.run("generate", "--from", record, "--url", site.url, "-o", "again.mp4")
        assert again.exit_status() == 0 and "byte for byte" in again.log, again.log
