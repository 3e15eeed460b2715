"""Workers are killed or stopped in the middle of a job, and the next one goes on from there."""

import random

import numpy as np
import pytest

from reelq.client import Client
from support import actions, transfer
from support.samples import frames_of, image
from support.service import QUICK, until

pytestmark = pytest.mark.slow

CLIP = QUICK | dict(num_inference_steps=8, seed=1)
STATES = "SELECT max(step) FROM states"


def requests(client, folder):
    frames = actions.pixels(13, 48, 32)
    (folder / "in.png").write_bytes(image(frames[0]))
    (folder / "in.mp4").write_bytes(transfer.lossless(frames))
    picture, video = (client.upload(folder / name) for name in ("in.png", "in.mp4"))
    return [
        CLIP | dict(num_frames=1),
        CLIP | dict(speedup="fp8"),
        CLIP | dict(input=picture, generate_sound=True, speedup="cache"),
        CLIP | dict(input=video, num_frames=13),
        CLIP | dict(num_frames=13, num_video_frames_per_chunk=5, num_inference_steps=3),
        transfer.BASE | dict(input=video, controls={"edge": {}, "seg": {"input": video}}),
        actions.request_for("forward_dynamics", input=picture, action=actions.rows(8)),
        actions.request_for("inverse_dynamics", input=video),
        actions.request_for("policy", input=picture, num_chunks=2),
    ]


def files(job):
    return {name: artifact["sha256"] for name, artifact in job["artifacts"].items()}


def test_a_kill_at_a_random_step_of_any_mode_costs_no_attempt_and_changes_no_byte(
    new_site, tmp_path
):
    site, chance = new_site("embedded", checkpoint_seconds=0, max_attempts=1), random.Random(20)
    server = site.start()
    with Client(site.url) as client:
        every_mode = requests(client, tmp_path)
    for request in every_mode:
        unbroken = site.succeeded(site.submit(request))
        site.allow_steps(0)
        job = site.submit(request)
        for step in range(1, chance.randrange(2, unbroken["progress"]["steps"])):
            site.allow_steps(step)
            site.running(job, step)
        until(lambda: site.sql(STATES)[0][0], "a saved state")
        server.kill()
        [(saved,)] = site.sql(STATES)
        site.allow_steps(None)
        server = site.start()
        job = site.succeeded(job)
        assert (files(job), job["attempts"]) == (files(unbroken), 1), request
        assert job["provenance"]["resumed_at_step"] == saved
    until(lambda: not [key for key in site.stored() if "-state." in key], "the states to go")


def test_a_job_that_a_narrow_replica_hands_back_ends_on_a_wide_one(new_site):
    site = new_site("cluster", grace_seconds=60)
    narrow, request = site.start(), CLIP | dict(lossless=True, num_inference_steps=200)
    unbroken = site.succeeded(site.submit(request))
    site.allow_steps(5)
    job = site.running(site.submit(request), 5)
    narrow.process.terminate()
    until(lambda: not site.sql("SELECT 1 FROM replicas WHERE state = 'busy'"), "it to stop")
    site.allow_steps(6)
    assert narrow.exit_status() == 0
    site.allow_steps(None)
    site.worker("--cfg-parallel-size", 2)
    job = site.succeeded(job)
    made = job["provenance"]
    assert made["resumed_at_step"] == site.steps_taken()[f"{job['id']}-1"] >= 5
    assert made["resumed_from"] == ["single"]
    assert (made["layout"], site.outcomes(job)) == ("cfg2", ["handed_back", "succeeded"])
    ours, expected = (frames_of(site.download(each)).astype(int) for each in (job, unbroken))
    assert np.abs(ours - expected).max() <= 1 and expected.std() > 10
