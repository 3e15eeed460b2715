"""A healthy service, in both deployments."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime

import av
import numpy as np
import psutil
import pytest

from support.engines import SMALL, load_engine, render
from support.service import HELD, MODEL, READY, SLOW, until


def moment(job, name):
    return datetime.fromisoformat(job[name])


def test_a_lossless_clip_holds_the_engines_own_pixels(live, tmp_path):
    job = live.succeeded(live.submit(SMALL, seed=7, lossless=True, num_frames=8))
    clip = live.download(job)
    assert (hashlib.sha256(clip).hexdigest(), len(clip)) == (
        job["output"]["sha256"],
        job["output"]["bytes"],
    )
    (tmp_path / "clip.mp4").write_bytes(clip)
    with av.open(tmp_path / "clip.mp4") as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    # This process may split its sums over another number of threads.
    assert np.abs(frames.astype(int) - render(load_engine(MODEL)).frames).max() <= 1

    assert (job["attempts"], job["progress"]) == (1, {"step": 5, "steps": 5})
    starts = [warning[:25] for warning in job["warnings"]]
    assert starts == ["num_frames was rounded up", "lossless gives H.264 in t"]
    names = "queued", "text", "denoise", "decode", "encode", "check", "upload", "total"
    stages = {name: job["timings"][name] for name in names}
    assert all(0 < seconds <= stages["total"] for seconds in stages.values())
    on_ranks = stages["text"] + stages["denoise"] + stages["decode"]
    assert on_ranks < job["gpu_seconds"] < stages["total"] - stages["queued"]
    origin = job["provenance"]
    assert (origin["model"], origin["layout"], origin["request"]["seed"]) == (MODEL, "single", 7)


def test_an_approximation_is_recorded_with_the_clip(live):
    exact, cached = (
        live.succeeded(live.submit(speedup=s))["provenance"] for s in ("none", "cache")
    )
    assert (exact["approximations"], exact["computed_steps"]) == ([], 2)
    assert (cached["approximations"], cached["sparse_attention"]) == (["cache"], None)


@pytest.mark.slow
def test_fast_is_spelt_out_and_each_approximation_reports_what_it_did(live):
    job = live.succeeded(live.submit(speedup="fast,guidance_cache", num_inference_steps=8))
    made = job["provenance"]
    assert made["approximations"] == ["cache", "fp8", "fp8_attention", "guidance_cache"]
    assert made["fp8_attention"]["share"] == 0 and "Hopper" in made["fp8_attention"]["unused"]
    passes = made["guidance_cache"]
    assert passes["passes"] + passes["saved_passes"] == 2 * made["computed_steps"]


def test_sparse_attention_reports_its_share_and_error(live):
    fields = dict(size="320x320", num_frames=21, attention_tolerance=0.9)
    made = live.succeeded(live.submit(speedup=["sparse", "fp8"], **fields))["provenance"]
    assert made["approximations"] == made["request"]["speedup"] == ["fp8", "sparse"]
    report = made["sparse_attention"]
    assert 0.5 < report["share"] < 1 and 0 < report["error"] <= 0.9 and not report["forced_share"]


def test_an_idle_replica_is_woken(live):
    live.wait_for_wake_ups()


def test_startup_is_announced_once(live):
    assert live.commands[0].log.count(READY) == 1


@contextmanager
def step_held_up(site):
    """The running step lasts until the block ends. Gives the command that has the ranks."""
    [worker] = [command for command in site.commands if command.running and command.ranks]
    [rank] = worker.ranks
    rank.suspend()
    try:
        yield worker
    finally:
        rank.resume()


def test_cancelling_frees_the_ranks_within_a_step_and_leaves_no_file(live):
    job = live.running(live.submit(HELD))
    with step_held_up(live) as worker:
        ranks = worker.ranks
        until(lambda: live.get(job)["progress"] == live.get(job, wait=0.7)["progress"])
        step = live.http.post(f"/jobs/{job['id']}/cancel").json()["progress"]["step"]
        after = live.get(live.submit(), wait=0.7)
    live.succeeded(after)
    assert f"{job['id']}: stopped after step {step + 1}," in worker.log
    assert worker.ranks == ranks
    assert (live.get(job)["status"], live.outcomes(job)) == ("cancelled", ["cancelled"])
    assert not any(job["id"] in key for key in live.stored())


def test_a_flood_of_interactive_jobs_does_not_starve_a_paused_one(live):
    bulk = live.running(live.submit(SLOW, priority="bulk"))
    with step_held_up(live) as worker:
        flood = [live.submit(priority="interactive", num_inference_steps=100) for _ in range(4)]
    live.succeeded(flood[-1])
    live.http.post(f"/jobs/{bulk['id']}/cancel")
    pauses = re.findall(rf"{bulk['id']}: paused after step (\d+)", worker.log)
    assert len(pauses) > 1 and int(pauses[-1]) > int(pauses[0])


def test_an_interactive_job_pauses_a_bulk_one_which_then_gives_the_same_bytes(live):
    undisturbed = live.succeeded(live.release(live.submit(HELD, priority="bulk")))
    bulk = live.running(live.submit(HELD, priority="bulk"))
    normal, urgent = live.submit(), live.submit(priority="interactive")
    urgent, bulk = live.succeeded(urgent), live.succeeded(live.release(bulk))
    normal = live.succeeded(normal)
    assert moment(urgent, "finished_at") < moment(bulk, "finished_at")
    assert moment(urgent, "started_at") < moment(normal, "started_at")
    assert bulk["timings"]["paused"] > 0 and undisturbed["timings"]["paused"] is None
    assert live.outcomes(bulk) == ["succeeded"]
    assert bulk["output"]["sha256"] == undisturbed["output"]["sha256"]


def test_waiting_clients_hold_no_thread_or_connection(new_site):
    site = new_site("cluster")
    api = psutil.Process(site.api().ready().process.pid)
    job = site.submit()
    with ThreadPoolExecutor(200) as threads:
        answers = [threads.submit(site.get, job, wait=100) for _ in range(200)]
        until(lambda: sum(each.laddr.port == site.port for each in api.net_connections()) > 200)
        busy = (
            "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND state <> 'idle'"
        )
        until(lambda: len(site.sql(busy)) == 1)
        assert api.num_threads() < 40
        assert not any(answer.done() for answer in answers)
        site.http.post(f"/jobs/{job['id']}/cancel")
    assert {answer.result()["status"] for answer in answers} == {"cancelled"}
