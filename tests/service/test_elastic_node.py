"""An elastic node of four real ranks, through the whole service."""

import numpy as np
import pytest

from support.hooks import POISON, TEAMS
from support.samples import frames_of
from support.service import HELD, QUICK, is_gone, until

pytestmark = pytest.mark.slow

WIDE = dict(size="64x64", num_frames=9, seed=7, lossless=True, priority="interactive")


def largest_difference(site, job, other):
    return np.abs(frames_of(site.download(job)).astype(int) - frames_of(site.download(other))).max()


def start(new_site, deployment, **settings):
    site = new_site(deployment, **{TEAMS: 1} | settings)
    return site, site.start("--replicas", 4, "--elastic")


def backlog(site):
    """Give each rank a bulk job, and return them in the order of the ranks."""
    jobs = [site.submit(HELD, priority="bulk", seed=seed) for seed in range(4)]
    by_id = {job["id"]: site.running(job, step=2) for job in jobs}
    order = site.sql("SELECT id FROM jobs WHERE status = 'running' ORDER BY replica_id")
    return [by_id[id] for (id,) in order]


def unbroken(site, job):
    """Return the checksum that the job has when nothing interrupts it."""
    again = site.release(site.submit(HELD, seed=job["request"]["seed"]))
    return site.succeeded(again)["output"]["sha256"]


def replicas(site):
    return site.http.get("/admin/workers").json()["data"][0]["replicas"]


def test_a_wide_job_pauses_four_others_and_all_make_the_clips_that_they_would_alone(new_site):
    site, server = start(new_site, "embedded")
    bulk = backlog(site)
    wide = site.running(site.submit(HELD, **WIDE), step=2)
    assert [replica["wide_job"] for replica in replicas(site)] == [wide["id"]] * 4

    before = site.steps_taken()
    site.running(wide, step=before[f"{wide['id']}-1"] + 3)
    assert (site.steps_taken() - before).keys() == {f"{wide['id']}-1"}
    site.http.post(f"/jobs/{bulk.pop()['id']}/cancel")
    wide = site.succeeded(site.release(wide))
    bulk = [site.succeeded(site.release(job)) for job in bulk]

    made = wide["provenance"]
    assert (made["layout"], made["gpus"], len(server.ranks)) == ("cfg2-ulysses2", 4, 4)
    lone = site.succeeded(site.release(site.submit(HELD, **WIDE | {"priority": "normal"})))
    assert lone["provenance"]["layout"] == "single"
    assert largest_difference(site, wide, lone) <= 1
    on_ranks = sum(wide["timings"][stage] for stage in ("text", "denoise", "decode"))
    assert on_ranks < wide["gpu_seconds"] / 4 < wide["timings"]["total"]
    for job in bulk:
        assert (job["attempts"], job["output"]["sha256"]) == (1, unbroken(site, job))
        assert job["timings"]["paused"] > wide["timings"]["denoise"]
        assert job["gpu_seconds"] < job["timings"]["total"] - job["timings"]["paused"]


@pytest.mark.parametrize("fault", ["kill", "suspend"])
@pytest.mark.parametrize("in_wide_job", [False, True])
def test_a_lost_rank_costs_the_other_jobs_no_attempt_and_no_saved_step(
    new_site, fault, in_wide_job
):
    site, server = start(new_site, "cluster", checkpoint_seconds=0.01, lease_seconds=3)
    bulk, ranks = backlog(site), server.ranks
    until(lambda: len(site.sql("SELECT 1 FROM jobs WHERE furthest_step > 0")) == 4, "saves")
    victim = site.running(site.submit(HELD, **WIDE)) if in_wide_job else bulk.pop(2)
    saved = dict(site.sql("SELECT id, furthest_step FROM jobs"))

    getattr(ranks[2], fault)()
    until(lambda: all(map(is_gone, ranks)), "the node to restart")
    for job in victim, *bulk:
        site.release(job)

    assert site.outcomes(site.succeeded(victim)) == ["failed", "succeeded"]
    for job in map(site.succeeded, bulk):
        assert (job["attempts"], site.outcomes(job)) == (1, ["handed_back", "succeeded"])
        assert job["provenance"]["resumed_at_step"] >= saved[job["id"]]
        assert job["output"]["sha256"] == unbroken(site, job)


def test_a_job_that_keeps_killing_ranks_fails_alone(new_site):
    site, _ = start(new_site, "embedded", max_attempts=3)
    bulk = [site.running(site.submit(HELD, priority="bulk")) for _ in range(3)]
    poison = site.ended(site.submit(prompt=POISON))
    assert (poison["status"], poison["attempts"]) == ("failed", 3)
    assert [site.succeeded(site.release(job))["attempts"] for job in bulk] == [1] * 3
    assert site.sql("SELECT max(deferrals) FROM jobs") == [(0,)]


def test_a_node_that_is_stopped_in_a_wide_job_saves_the_paused_jobs_too(new_site):
    site, worker = start(new_site, "cluster", grace_seconds=3)
    bulk = backlog(site)
    wide = site.running(site.submit(HELD, **WIDE), step=2)
    assert worker.stop() == 0
    taken = site.steps_taken()
    assert site.get(wide)["status"] == "queued"
    for job in map(site.get, bulk):
        assert (job["status"], job["progress"]["step"]) == ("queued", taken[f"{job['id']}-1"])


@pytest.mark.gpu
def test_on_nccl_a_team_loses_a_rank_and_every_job_still_makes_its_clip(site_on_more_gpus):
    """These ranks are not forked, so the jobs are long, and one rank's time is made up."""
    site = site_on_more_gpus(checkpoint_seconds=0.5)
    server = site.start("--replicas", 4, "--elastic", "--dtype", "float32")
    request = QUICK | WIDE | dict(num_inference_steps=40)
    lone = site.succeeded(site.submit(request, priority="normal"))
    site.sql("UPDATE paces SET seconds_per_flop = 1")
    long = QUICK | dict(num_frames=201, size="512x512", num_inference_steps=200, seed=1)
    expected = site.succeeded(site.submit(long))["output"]["sha256"]
    bulk = [site.submit(long, priority="bulk") for _ in range(4)]
    for job in bulk:
        site.running(job, step=2)
    wide = site.succeeded(site.submit(request))
    assert wide["provenance"]["layout"] == "cfg2-ulysses2"
    assert largest_difference(site, wide, lone) <= 1

    site.sql("DELETE FROM paces WHERE gpus > 1")
    victim = site.running(site.submit(request))
    server.ranks[2].kill()
    assert site.outcomes(site.succeeded(victim)) == ["failed", "succeeded"]
    bulk = list(map(site.succeeded, bulk))
    assert [site.outcomes(job) for job in bulk] == [["handed_back", "succeeded"]] * 4
    assert {job["output"]["sha256"] for job in bulk} == {expected}
