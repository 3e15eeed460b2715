"""Several ranks to a replica, and several replicas to a worker, through the whole service."""

import io
import json

import av
import numpy as np
import pytest

from support.commands import runner
from support.engines import SMALL, load_engine, render
from support.service import HELD, MODEL, is_gone, until


def test_a_parallel_layout_makes_the_single_rank_clip_also_after_losing_a_rank(new_site):
    site = new_site("embedded")
    server = site.start("--tensor-parallel-size", 2)
    cancelled, first_ranks = site.running(site.submit(HELD)), server.ranks
    site.http.post(f"/jobs/{cancelled['id']}/cancel")
    jobs = [site.succeeded(site.submit(SMALL, seed=7, lossless=True))]
    assert server.ranks == first_ranks and len(first_ranks) == 2

    first_ranks[1].kill()  # while idle, which costs no job an attempt
    until(lambda: all(map(is_gone, first_ranks)), "the whole group to go")
    jobs.append(site.succeeded(site.submit(SMALL, seed=7, lossless=True)))

    assert jobs[0]["output"]["sha256"] == jobs[1]["output"]["sha256"]
    assert [(job["provenance"]["layout"], job["attempts"]) for job in jobs] == [("tp2", 1)] * 2
    with av.open(io.BytesIO(site.download(jobs[0]))) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    assert np.abs(frames.astype(int) - render(load_engine(MODEL)).frames).max() <= 1
    on_ranks = sum(jobs[0]["timings"][stage] for stage in ("text", "denoise", "decode"))
    claimed = jobs[0]["timings"]["total"] - jobs[0]["timings"]["queued"]
    assert on_ranks < jobs[0]["gpu_seconds"] / 2 < claimed


def test_two_replicas_share_a_queue_and_pause_only_when_neither_is_free(new_site):
    site = new_site("cluster")
    worker = site.start("--replicas", 2, "--pool", "default", "--pool", "lent")
    endless = HELD | {"priority": "bulk"}
    first = site.running(site.submit(endless))
    site.succeeded(site.submit(priority="interactive", pool="lent"))
    site.succeeded(site.submit(priority="interactive"))
    assert "paused" not in worker.log

    second = site.running(site.submit(endless))
    assert len(site.sql("SELECT DISTINCT replica_id FROM jobs WHERE status = 'running'")) == 2
    borrower = site.submit(priority="interactive", pool="lent")
    site.succeeded(site.submit(priority="interactive"))
    assert worker.log.count("paused after step") == 1
    assert [site.get(job)["status"] for job in (first, second, borrower)] == [
        "running",
        "running",
        "queued",
    ]


@pytest.mark.slow
def test_a_mixed_node_pauses_the_wide_replica_and_leaves_the_narrow_one_idle(new_site):
    site = new_site("embedded")
    server = site.start("--mix", "1xcfg2,1x1")
    assert len(server.ranks) == 3 and "1 x cfg2 and 1 x single" in server.log
    # On a busy machine, a replica could otherwise be silent for long enough to count as gone.
    site.sql(
        "CREATE TRIGGER at_hand AFTER UPDATE OF state ON replicas "
        "BEGIN UPDATE replicas SET seen_at = '2999-01-01' WHERE id = NEW.id; END"
    )
    until(lambda: len(site.sql("SELECT 1 FROM replicas WHERE seen_at = '2999-01-01'")) == 2)
    bulk = [site.running(site.submit(HELD, priority="bulk")) for _ in range(2)]
    assert [job["provenance"]["layout"] for job in bulk] == ["single", "cfg2"]
    site.succeeded(site.release(bulk[0]))
    until(lambda: site.sql("SELECT 1 FROM paces"))
    site.sql("UPDATE paces SET seconds_per_flop = 1")  # No job is overdue at this pace.
    urgent = site.succeeded(site.submit(priority="interactive", num_inference_steps=40))
    assert urgent["provenance"]["layout"] == "cfg2"
    assert site.succeeded(site.release(bulk[1]))["timings"]["paused"] > 0


def test_a_backlog_shares_steps_and_the_benchmark_says_so(new_site, monkeypatch, capsys, tmp_path):
    site = new_site("embedded")
    site.start("--max-batch", 4)
    reelq = runner(site.url, monkeypatch, capsys, tmp_path)
    request = json.dumps(dict(prompt="A car", num_frames=5, num_inference_steps=100))
    flags = "bench", "jobs", "--size", "32x32", "--backlog", 4, "--json", "--request"
    results = json.loads(reelq(*flags, request).out)
    assert results["runs"][0]["provenance"]["shared_steps"] == 0
    assert results["backlog"]["shared_steps"] > 0 and results["backlog"]["idle_share"] is None
    assert "their own flags" in reelq(*flags, '{"size": "64x64"}', status=1).out
