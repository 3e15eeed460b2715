"""Saving and resuming, on a replica with a real rank whose loop each test turns by hand."""

import threading
import time

import pytest

from reelq.jobs.errors import StoreBroken
from reelq.jobs.queue import transitions
from reelq.jobs.storage import garbage
from reelq.worker.ranks.processes import RanksLost
from reelq.worker.stages import saves
from support.replicas import refuse_uploads, rollout, transfer
from support.service import PATIENCE, until

pytestmark = pytest.mark.parametrize("database", ["sqlite"])


def clip(queue, **fields):
    return queue.submit(seed=1, size="32x32", num_frames=5, **fields)


def files(job):
    return {name: artifact.sha256 for name, artifact in job.artifacts.items()}


def states_in(queue):
    garbage.sweep(queue.db, queue.store)
    return sorted(key for key in queue.stored() if "-state." in key)


def run_to(bench, step):
    """Turn the loop until its job has taken that step, letting each save end before the next."""
    while not (bench.open_jobs and bench.open_jobs[-1].step >= step):
        bench.turn()
        bench.open_jobs[-1].saves.wait()


def hand_back_at(bench, job, step):
    """Stop the replica after that step, and put a new one in its place."""
    run_to(bench, step)
    bench.replica.drain(time.monotonic())
    job = bench.attempt(job)
    bench.enrol()
    return job


def count_steps(monkeypatch, ranks, dying_at=None):
    """Return a list of the steps that the ranks take from now on. They are lost in `dying_at`."""
    taken = []

    def step(key, real=ranks.step):
        stepped = real(key)
        if stepped[0].step == dying_at:
            raise RanksLost("Rank 0 exited")
        taken.append(stepped[0].step)
        return stepped

    monkeypatch.setattr(ranks, "step", step)
    return taken


def save_every_step(bench):
    bench.queue.settings = bench.queue.settings.model_copy(update={"checkpoint_seconds": 0})
    bench.enrol()


@pytest.mark.parametrize(("submit", "step"), [(clip, 2), (rollout, 4), (transfer, 5)])
def test_a_job_that_is_handed_back_repeats_no_step(queue, bench, monkeypatch, submit, step):
    unbroken, taken = bench.attempt(submit(queue)), count_steps(monkeypatch, bench.ranks)
    pace = queue.sql("SELECT mean_busy_seconds FROM pools")
    job = hand_back_at(bench, submit(queue), step)
    assert (job.status, job.attempts, job.progress.step) == ("queued", 0, step)
    assert len(states_in(queue)) == (1 if submit is clip else (step + 1) // 2)
    job = bench.attempt(job)
    assert files(job) == files(unbroken) != {}
    assert taken == list(range(1, job.progress.steps + 1))
    made, plain = job.provenance, unbroken.provenance
    assert (made.resumed_at_step, made.resumed_from) == (step, ["single"])
    assert (plain.resumed_at_step, plain.resumed_from) == (None, [])
    assert made.computed_steps == plain.computed_steps
    assert states_in(queue) == [] == queue.sql("SELECT * FROM states")
    assert queue.sql("SELECT mean_busy_seconds FROM pools") == pace


def test_a_job_resumes_when_its_inputs_were_read_ahead(queue, bench):
    job = hand_back_at(bench, transfer(queue), 3)
    queue.submit(priority="interactive")
    bench.preparer.read_ahead(queue.claim(queue.join("other")))
    assert job.id in bench.preparer.readers
    assert bench.attempt(job).provenance.resumed_at_step == 3


def test_a_short_job_saves_nothing(queue, bench):
    assert bench.attempt(rollout(queue)).status == "succeeded"
    assert queue.sql("SELECT furthest_step FROM jobs") == [(None,)]
    assert queue.sql("SELECT * FROM garbage") == []


def test_a_paused_job_is_saved_as_soon_as_its_worker_begins_to_stop(queue, bench):
    bulk = clip(queue, priority="bulk")
    run_to(bench, 2)
    urgent = clip(queue, priority="interactive")
    until(lambda: bench.turn() or len(bench.open_jobs) == 2)
    bench.replica.drain(time.monotonic() + 3600)
    bench.turn()
    until(lambda: queue.sql("SELECT step FROM states WHERE job_id = :id", id=bulk.id) == [(2,)])
    assert [bench.attempt(job).status for job in (urgent, bulk)] == ["succeeded"] * 2


def test_steps_go_on_while_a_save_hangs_and_the_late_file_is_deleted(queue, bench, monkeypatch):
    hung, released, stored = threading.Event(), threading.Event(), threading.Event()

    def put(key, file, content_type, real=queue.store.put):
        if "-state." not in key:
            return real(key, file, content_type)
        hung.set()
        released.wait(PATIENCE)
        real(key, file, content_type)
        stored.set()

    monkeypatch.setattr(queue.store, "put", put)
    save_every_step(bench)
    job = clip(queue)
    bench.turn(2)
    assert hung.wait(PATIENCE)
    assert bench.attempt(job).status == "succeeded" and states_in(queue) == []
    released.set()
    assert stored.wait(PATIENCE)
    until(lambda: states_in(queue) == [], "the late file to go")


def test_a_save_that_fails_costs_nothing_and_the_next_makes_up_for_it(
    queue, bench, monkeypatch, caplog
):
    save_every_step(bench)
    job = rollout(queue)
    with monkeypatch.context() as patch:
        refuse_uploads(patch, queue.store, "-state.", StoreBroken("403"))
        run_to(bench, 4)
    assert "step 4 was not saved: 403" in caplog.text
    job = bench.attempt(hand_back_at(bench, job, 5))
    assert (job.status, job.attempts, job.provenance.resumed_at_step) == ("succeeded", 1, 5)


def test_a_full_disk_under_the_rank_costs_only_the_save(queue, bench, caplog):
    job = clip(queue)
    (bench.scratch / f"{job.id}-1.2.part").symlink_to("/dev/full")
    job = hand_back_at(bench, job, 2)
    assert (job.status, job.attempts, job.progress.step) == ("queued", 0, 0)
    assert bench.ranks.alive and "step 2 was not saved" in caplog.text


@pytest.mark.parametrize("fault", ["flipped", "missing", "format", "recipe"])
def test_an_unsound_state_is_passed_over(queue, bench, monkeypatch, caplog, fault):
    job = hand_back_at(bench, clip(queue), 2)
    [path] = map(queue.store.path, states_in(queue))
    if fault == "flipped":
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    elif fault == "missing":
        path.unlink()
    elif fault == "format":
        monkeypatch.setattr(saves, "STATE_VERSION", 0)
    else:
        queue.sql("UPDATE jobs SET recipe = replace(recipe, 'A robot', 'A car')")
    taken = count_steps(monkeypatch, bench.ranks)
    job = bench.attempt(job)
    assert (job.status, job.attempts, job.provenance.resumed_at_step) == ("succeeded", 1, None)
    assert taken == [1, 2, 3, 4] and "is passed over" in caplog.text


def test_the_chunks_before_a_damaged_one_are_kept(queue, bench):
    unbroken, job = bench.attempt(transfer(queue)), hand_back_at(bench, transfer(queue), 5)
    queue.store.path(states_in(queue)[1]).write_bytes(b"")
    job = bench.attempt(job)
    assert (files(job), job.provenance.resumed_at_step) == (files(unbroken), 2)


def test_a_job_that_kills_its_ranks_at_the_same_step_still_ends(queue, bench, monkeypatch):
    save_every_step(bench)
    job, taken = clip(queue), count_steps(monkeypatch, bench.ranks, dying_at=3)
    run_to(bench, 2)
    counted = [bench.attempt(job).attempts for _ in range(queue.settings.max_attempts + 1)]
    assert (counted, taken) == ([0, 1, 2, 3], [1, 2])
    assert queue.get(job.id).error.code == "ranks_lost" and states_in(queue) == []


def test_a_superseded_attempt_stops_saving(queue, bench):
    save_every_step(bench)
    job = clip(queue)
    run_to(bench, 1)
    queue.lapse_leases()
    transitions.expire_leases(queue.db, transitions.retry_policy(queue.settings))
    bench.replica.take_turn()  # Without a heartbeat, it does not know yet.
    bench.open_jobs[-1].saves.wait()
    assert queue.sql("SELECT step FROM states") == [(1,)] and len(states_in(queue)) == 1
    assert bench.attempt(job).provenance.resumed_at_step == 1
