"""The fault policy, on a replica with a real rank. Each test turns the replica's loop by hand."""

import os
import subprocess
import threading
import time

import av
import numpy as np
import pytest
from PIL import Image

from reelq.jobs.errors import DatabaseUnavailable, StoreBroken
from reelq.jobs.fleet import replicas
from reelq.jobs.queue import transitions
from reelq.jobs.storage import uploads
from reelq.spec.card import Capacity
from reelq.spec.errors import CannotServe
from reelq.worker.ranks.processes import OutOfMemory, RanksStuck
from reelq.worker.replica import initial_provenance
from reelq.worker.stages import artifacts, limits
from support.replicas import refuse_uploads, rollout, transfer
from support.service import PATIENCE, until

pytestmark = pytest.mark.parametrize("database", ["sqlite"])

SMALL = Capacity(replica="small", memory=5000, reserved=0, bytes_per_token=1, bytes_per_pixel=1)
LARGE = SMALL.model_copy(update={"replica": "large", "memory": 50_000})


def test_a_clip_is_stored_as_the_artifact_video(queue, bench):
    job = bench.attempt(queue.submit())
    video = job.artifacts["video"]
    assert (video.sha256, video.content_type) == (job.output.sha256, "video/mp4")
    assert queue.service.artifact(job.id, None, "video").stat().st_size == video.bytes


def test_a_clips_poster_is_its_first_frame_and_an_image_has_none(queue, bench):
    job = bench.attempt(queue.submit(lossless=True))
    assert ".poster.jpg?" in job.output.poster_url and [*job.artifacts] == ["video"]
    poster = np.float32(Image.open(queue.service.artifact(job.id, None, "poster")).convert("L"))
    with av.open(queue.service.artifact(job.id, None)) as clip:
        frames = [np.float32(frame.to_image().convert("L")) for frame in clip.decode()]
    errors = [np.abs(frame - poster).mean() for frame in frames]
    assert errors[0] < min(errors[1:]) / 2
    assert bench.attempt(queue.submit(num_frames=1)).output.poster_url is None


def test_a_blank_clip_succeeds_with_its_verdict(queue, bench, monkeypatch):
    decode = bench.ranks.decode
    monkeypatch.setattr(bench.ranks, "decode", lambda *a: (0 * chunk for chunk in decode(*a)))
    job = bench.attempt(queue.submit())
    assert (job.status, job.output.checks["blank"]) == ("succeeded", True)


def test_a_clip_unlike_its_request_is_neither_stored_nor_made_again(queue, bench, monkeypatch):
    decode = bench.ranks.decode
    monkeypatch.setattr(bench.ranks, "decode", lambda *a: list(decode(*a))[1:])
    job = bench.attempt(queue.submit())
    assert (job.status, job.attempts, queue.stored()) == ("failed", 1, set())
    assert (job.error.code, job.error.message) == ("invalid_clip", "the clip has 8 frames, not 9")


def test_a_damaged_file_is_made_again(queue, bench, monkeypatch):
    def damage_and_check(path, *arguments, check=artifacts.check_clip):
        os.truncate(path, 100)
        return check(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(artifacts, "check_clip", damage_and_check)
        job = bench.attempt(queue.submit())
    assert (job.status, job.attempts, queue.stored()) == ("queued", 1, set())
    assert bench.attempt(job).status == "succeeded"


def test_a_job_that_always_fills_the_disk_costs_no_attempt_and_fails_in_the_end(queue, bench):
    job = queue.submit()
    for number in range(1, transitions.MOST_DEFERRALS + 2):
        assert (job.status, job.attempts) == ("queued", 0)
        (bench.scratch / f"{job.id}-{number}.mp4").symlink_to("/dev/full")
        bench.replica.health.record_success()  # This resets the backoff before each self-test.
        job = bench.attempt(job)
    assert job.error.code == "host_exhausted"
    assert job.error.message.endswith("5 times. The disk for temporary files is full")


def test_the_job_behind_one_that_was_handed_back_goes_first(new_queue):
    queue = new_queue(retry_seconds=3600)
    replica, first, second = queue.join(), queue.submit(), queue.submit()
    policy = transitions.retry_policy(queue.settings)
    transitions.defer(queue.db, queue.claim(replica).ticket, transitions.WORKER_LOST, 0, policy)
    assert queue.claim(replica).job.id == second.id
    assert queue.claim(replica) is None and queue.get(first.id).attempts == 0


def test_a_store_that_stays_unavailable_costs_no_attempt(queue, bench, monkeypatch):
    monkeypatch.setattr(limits, "STORE_OUTAGE_SECONDS", 0.1)
    bench.turn()
    root = queue.store.path("")
    root.rename(root.with_name("unmounted"))
    job = bench.attempt(queue.submit())
    assert (job.status, job.attempts, root.exists()) == ("queued", 0, False)
    assert "The storage folder" in bench.trouble()


def test_an_upload_that_is_refused_is_not_waited_out(queue, bench, monkeypatch):
    job, behind = queue.submit(), queue.submit()
    refuse_uploads(monkeypatch, queue.store, job.id, StoreBroken("403"))
    for _ in range(3):
        job = bench.attempt(job)
    assert (job.status, job.attempts, job.error.code) == ("failed", 3, "storage_unavailable")
    assert bench.attempt(behind).status == "succeeded"


def test_a_store_that_refuses_every_clip_stops_the_replica_and_fails_no_job(
    queue, bench, monkeypatch
):
    with monkeypatch.context() as patch:
        refuse_uploads(patch, queue.store, "jobs/", StoreBroken("Access denied"))
        job = bench.attempt(queue.submit())
        bench.turn(2)
        assert "self-test failed: Access denied" in bench.trouble()
        assert bench.claim_count() == 1
    job = bench.attempt(job)
    assert job.status == "succeeded" and len(queue.stored()) == 2  # The clip and its poster.


def test_a_missing_table_makes_the_replica_unhealthy_until_it_is_back(queue, bench):
    job = queue.submit()
    queue.sql("ALTER TABLE shares RENAME TO elsewhere")
    bench.turn()
    assert "shares" in bench.trouble()
    queue.sql("ALTER TABLE elsewhere RENAME TO shares")
    assert bench.attempt(job).status == "succeeded"


def test_a_hung_write_loses_its_job_and_takes_the_replica_out(queue, bench, monkeypatch):
    hung, released = threading.Event(), threading.Event()
    monkeypatch.setattr(limits, "transfer_seconds", lambda *a: 0)
    monkeypatch.setattr(queue.store, "put", lambda *a: (hung.set(), released.wait(PATIENCE)))
    job = queue.submit()
    while queue.get(job.id).provenance is None or bench.open_jobs:
        bench.replica.take_turn()
    assert hung.wait(PATIENCE)
    bench.replica.heartbeat.beat()
    assert (queue.get(job.id).status, queue.get(job.id).attempts) == ("queued", 0)
    assert "upload stage made no progress" in replicas.why_none_is_ready(queue.db)
    released.set()
    assert bench.replica.finisher.is_empty(within=PATIENCE)
    assert bench.outcomes(job) == ["handed_back"]


def test_a_rank_that_cannot_be_killed_ends_the_worker(queue, bench, monkeypatch):
    def never_ends(seconds):
        raise subprocess.TimeoutExpired("rank", seconds)

    job = queue.submit()
    bench.turn()
    [process] = bench.ranks.processes.children
    process.kill()
    monkeypatch.setattr(process, "wait", never_ends)
    job = bench.attempt(job)
    assert (job.status, job.attempts) == ("queued", 1)
    assert [type(error) for error in bench.fatal] == [RanksStuck]
    assert not bench.ranks.alive and bench.claim_count() == 1


def test_a_claim_whose_answer_was_lost_costs_no_attempt(queue, bench, monkeypatch):
    def claim_and_hang_up(*arguments, claim=transitions.claim):
        claim(*arguments)
        raise DatabaseUnavailable("The connection broke after the commit")

    job = queue.submit()
    with monkeypatch.context() as patch:
        patch.setattr(transitions, "claim", claim_and_hang_up)
        assert bench.replica.leases.claim(initial_provenance(bench.ranks)) is None
    assert queue.get(job.id).status == "running"
    bench.attempt(job)
    job = bench.attempt(job)
    assert (job.status, job.attempts) == ("succeeded", 1)


def run_out_of_memory(monkeypatch, ranks):
    def step(*keys):
        raise OutOfMemory("Rank 0 ran out of memory")

    monkeypatch.setattr(ranks, "step", step)


def test_jobs_that_run_out_of_memory_do_not_count_against_the_replica(queue, bench, monkeypatch):
    run_out_of_memory(monkeypatch, bench.ranks)
    for _ in range(4):
        job = bench.attempt(queue.submit())
        assert (job.error.code, job.attempts) == ("out_of_memory", 1)
        assert bench.trouble() is None


def test_a_job_that_runs_out_of_memory_is_left_to_a_larger_replica(queue, bench, monkeypatch):
    large = queue.join("large", capacity=LARGE)
    bench.enrol(capacity=SMALL)
    run_out_of_memory(monkeypatch, bench.ranks)
    job = bench.attempt(queue.submit())
    assert (job.status, job.attempts) == ("queued", 0)
    assert queue.claim(bench.info) is None and queue.claim(large).job.id == job.id


def test_a_job_from_before_the_pool_had_a_model_is_measured_at_its_claim(new_queue, bench):
    bench.queue = queue = new_queue(retry_seconds=0, min_free_disk_mb=0)
    big, too_big = queue.submit(size="128x128"), queue.submit(size="512x512")
    large = queue.join("large", capacity=LARGE)
    bench.enrol(capacity=SMALL)
    assert bench.attempt(big).status == "queued"
    assert "largest replica (large)" in bench.attempt(too_big).error.message
    assert queue.claim(bench.info) is None and queue.claim(large).job.id == big.id


def test_a_paused_job_resumes_with_the_same_bytes(queue, bench):
    undisturbed = bench.attempt(queue.submit(seed=1))
    bulk = queue.submit(seed=1, priority="bulk")
    bench.turn(2)
    urgent = bench.attempt(queue.submit(priority="interactive"))
    assert (urgent.status, queue.get(bulk.id).status) == ("succeeded", "running")
    bulk = bench.attempt(bulk)
    assert bulk.output.sha256 == undisturbed.output.sha256
    assert bulk.timings.paused == pytest.approx(urgent.gpu_seconds, abs=0.05)


@pytest.mark.parametrize(("deferrals", "paused"), [(2, True), (3, False)])
def test_a_job_that_was_often_deferred_is_not_paused(queue, bench, deferrals, paused):
    """Otherwise a few jobs that kill the ranks would use up its deferrals, and so fail it."""
    bulk = queue.submit(priority="bulk")
    queue.sql("UPDATE jobs SET deferrals = :deferrals", deferrals=deferrals)
    bench.turn(2)
    urgent = queue.submit(priority="interactive")
    bulk = bench.attempt(bulk)
    assert (bulk.status, bool(bulk.timings.paused)) == ("succeeded", paused)
    assert bench.outcomes(urgent) == (["succeeded"] if paused else [])


# A job's first turn begins it. Then each chunk takes two steps, and a turn to be decoded.
TURNS_INTO_SECOND_CHUNK = 5


def test_a_rollout_that_is_paused_between_chunks_gives_the_same_files(queue, bench):
    undisturbed, bulk = bench.attempt(rollout(queue)), rollout(queue, priority="bulk")
    bench.turn(TURNS_INTO_SECOND_CHUNK)
    [running] = bench.replica.leases.held
    assert (running.step, queue.get(bulk.id).progress.steps) == (3, 6)
    urgent = queue.submit(priority="interactive")
    while not queue.get(urgent.id).finished:
        bench.turn()
    bulk = bench.attempt(bulk)
    assert bulk.timings.paused and bulk.provenance.computed_steps == 6
    for name in ("video", "actions"):
        assert bulk.artifacts[name].sha256 == undisturbed.artifacts[name].sha256


@pytest.mark.parametrize("chain", [rollout, transfer])
def test_a_chain_that_is_cancelled_midway_stops_and_leaves_nothing(queue, bench, chain):
    job = chain(queue)
    bench.turn(TURNS_INTO_SECOND_CHUNK)
    assert not bench.replica.finisher.is_empty()
    queue.service.cancel(job.id, None)
    bench.turn()
    assert bench.replica.finisher.is_empty(within=PATIENCE)
    assert (bench.open_jobs, bench.ranks.allowances, queue.stored()) == ([], {}, set())


def test_a_rollout_waits_for_a_slow_encoder_and_ends_with_one_that_fails(queue, bench, monkeypatch):
    released, decoded, decode = threading.Event(), [], bench.ranks.decode

    def write(writer, frames):
        released.wait(PATIENCE)
        raise OSError("The encoder broke")

    monkeypatch.setattr(artifacts.Mp4Writer, "write", write)
    monkeypatch.setattr(bench.ranks, "decode", lambda *a: decoded.append(a[1]) or decode(*a))
    job = rollout(queue)
    bench.turn(TURNS_INTO_SECOND_CHUNK + 1)
    threading.Timer(0.2, released.set).start()
    bench.replica.take_turn()
    assert decoded == ["actions", "video"]
    assert bench.replica.finisher.is_empty(within=PATIENCE)
    assert (bench.open_jobs, bench.outcomes(job)) == ([], ["failed"])


class Clock:
    """Moves the jobs' clock ahead, as if an action had taken that long."""

    def __init__(self, monkeypatch):
        self.ahead, self._patch = 0, monkeypatch
        fake = type("time", (), dict(perf_counter=time.perf_counter, monotonic=self.monotonic))
        monkeypatch.setattr("reelq.worker.running_job.time", fake)

    def monotonic(self):
        return time.monotonic() + self.ahead

    def slow_down(self, owner, name, seconds, meanwhile=lambda: None):
        real = getattr(owner, name)

        def slowly(*arguments):
            meanwhile()
            self.ahead += seconds
            return real(*arguments)

        self._patch.setattr(owner, name, slowly)


def charges(queue):
    """Return what jobs, attempts, usage and the tenant's fair share have each been charged."""
    columns = [("gpu_seconds", table) for table in ("jobs", "attempts", "ledger")]
    sums = (f"SELECT sum({name}) FROM {table}" for name, table in [*columns, ("served", "shares")])
    return [queue.sql(query)[0][0] for query in sums]


def test_the_time_before_the_first_step_is_charged(queue, bench, monkeypatch):
    Clock(monkeypatch).slow_down(bench.preparer, "prepare", 1000)
    bench.attempt(queue.submit())
    assert all(1000 < charge < 2000 for charge in charges(queue))


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_the_step_in_which_a_job_ends_is_charged(queue, bench, monkeypatch, action):
    job = queue.submit()
    end = getattr(queue.service, action)
    Clock(monkeypatch).slow_down(bench.ranks, "step", 1000, lambda: end(job.id, None))
    bench.turn(3)
    assert all(1000 < charge < 2000 for charge in charges(queue)[0 if action == "cancel" else 2 :])


def test_a_job_pays_for_the_restart_that_it_causes(queue, bench, monkeypatch):
    def does_not_start():
        raise CannotServe("It did not start")

    monkeypatch.setattr(bench.ranks, "start", does_not_start)
    Clock(monkeypatch).slow_down(bench.ranks, "start", 1000)
    job = queue.submit()
    bench.turn()
    bench.ranks.kill()
    bench.attempt(job)
    assert all(1000 < charge < 2000 for charge in charges(queue))


def test_the_heartbeat_slows_down_during_a_long_first_step(queue, bench):
    queue.submit()
    bench.turn()
    [running] = bench.replica.leases.held
    running.stepped_at -= 60
    assert bench.replica.heartbeat.interval_seconds() == 0.5
    bench.attempt(running)


def read_ahead(bench, running):
    """Take that job's first step, and make the pass that this asks for. Returns the readers."""
    bench.turn(2)
    ending = bench.preparer.ending_soon.get_nowait()
    assert ending.job.id == running.id
    bench.preparer.read_ahead(ending)
    return dict(bench.preparer.readers)


def test_the_next_jobs_inputs_are_read_ahead_without_claiming_it(queue, bench, monkeypatch):
    running, following, later = queue.submit(), transfer(queue), transfer(queue)
    [(job_id, reader)] = read_ahead(bench, running).items()
    assert (job_id, queue.get(job_id).status) == (following.id, "queued")
    until(lambda: not reader.chunks.empty())
    with monkeypatch.context() as patch:
        patch.setattr(uploads, "fetch", None)
        ahead = bench.attempt(following)
    late = bench.attempt(later)
    assert ahead.status == "succeeded" and ahead.warnings == late.warnings
    for name in ("video", "control_edge"):
        assert ahead.artifacts[name].sha256 == late.artifacts[name].sha256


def test_a_job_that_another_replica_took_is_no_longer_read(queue, bench):
    running, taken = queue.submit(), transfer(queue)
    assert taken.id in read_ahead(bench, running)
    [reading] = [thread for thread in threading.enumerate() if taken.id in thread.name]
    claim = queue.claim(queue.join("other"))
    bench.preparer.read_ahead(claim)
    assert (claim.job.id, bench.preparer.readers) == (taken.id, {})
    until(lambda: not reading.is_alive())
    bench.attempt(running)


def test_a_fault_while_reading_ahead_costs_the_job_nothing(queue, bench, monkeypatch):
    running, following = queue.submit(), rollout(queue)
    with monkeypatch.context() as patch:
        patch.setattr(uploads, "fetch", None)
        reader = read_ahead(bench, running)[following.id]
        until(lambda: reader.has_failed)
    assert bench.attempt(following).status == "succeeded"
    assert bench.outcomes(following) == ["succeeded"]


def test_an_input_that_hangs_defers_its_job_and_frees_the_replica(queue, bench, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(uploads, "fetch", lambda *_: released.wait())
    monkeypatch.setattr(limits, "transfer_seconds", lambda *_: 0.01)
    monkeypatch.setattr("reelq.worker.stages.reader.CLOSE_SECONDS", 0)
    job = bench.attempt(rollout(queue))
    released.set()
    assert (job.status, job.attempts) == ("queued", 0)
    assert queue.sql("SELECT error_code FROM attempts") == [("stage_overdue",)]
