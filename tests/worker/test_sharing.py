"""`--max-batch`, on a replica with a real rank. Each test turns the replica's loop by hand."""

import time
from types import SimpleNamespace

import pytest

from reelq.spec.card import Capacity
from reelq.spec.plan import GroupPlan
from reelq.worker import replica, running_job
from reelq.worker.ranks.group import RankGroup
from reelq.worker.ranks.processes import OutOfMemory
from support.queues import TINY
from support.replicas import rollout
from support.service import PATIENCE, until

pytestmark = pytest.mark.parametrize(
    "database", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)]
)

LARGE = dict(size="512x512", num_frames=33, num_inference_steps=1, guidance_scale=1)


@pytest.fixture(scope="module")
def ranks():
    group = RankGroup(GroupPlan(TINY, max_batch=3))
    yield group
    group.close()


@pytest.fixture(autouse=True)
def steps(bench, monkeypatch):
    """The ids of the jobs in each step so far."""
    taken = []

    def step(*keys, real=bench.ranks.step):
        taken.append([key.rpartition("-")[0] for key in keys])
        return real(*keys)

    monkeypatch.setattr(bench.ranks, "step", step)
    monkeypatch.setattr(replica, "JOIN_POLL_SECONDS", 0)
    return taken


def submit(queue, steps=2, **fields):
    return queue.submit(**dict(num_inference_steps=steps, seed=1) | fields).id


def finish(bench, *ids):
    def ended():
        bench.turn()
        assert bench.open_jobs or bench.replica.finisher.is_empty(within=PATIENCE)
        return all(bench.queue.get(job_id).finished_at for job_id in ids)

    until(ended)
    return [bench.queue.get(job_id) for job_id in ids]


def test_jobs_join_and_leave_between_steps_and_never_exceed_the_limit(queue, bench, steps):
    a, b, c, d = (submit(queue, count) for count in (1, 4, 2, 2))
    jobs = finish(bench, a, b, c, d)
    assert steps == [[a, b, c], [b, c, d], [b, d], [b]]
    assert [job.provenance.shared_steps for job in jobs] == [1, 3, 2, 2]


def test_cancelling_one_leaves_the_others_alone(queue, bench, steps):
    a, b, c = (submit(queue) for _ in range(3))
    until(lambda: bench.turn() or steps)
    queue.service.cancel(a, None)
    jobs = finish(bench, a, b, c)
    assert steps == [[a, b, c], [b, c]]
    assert [(job.status, job.attempts) for job in jobs[1:]] == [("succeeded", 1)] * 2


def test_a_steps_time_is_split_by_arithmetic(queue, bench, monkeypatch):
    def step(*keys, real=bench.ranks.step):
        skipped.append(300)
        return real(*keys)

    guided, unguided, skipped = submit(queue, 1), submit(queue, 1, guidance_scale=1), []
    clock = SimpleNamespace(
        monotonic=lambda: time.monotonic() + sum(skipped), perf_counter=time.perf_counter
    )
    monkeypatch.setattr(running_job, "time", clock)
    monkeypatch.setattr(bench.ranks, "step", step)
    charged = [job.gpu_seconds for job in finish(bench, guided, unguided)]
    assert charged == pytest.approx([200, 100], abs=10)


def test_small_jobs_do_not_pass_a_large_one_whose_turn_it_is(queue, bench, steps):
    a, large, b, c = submit(queue), submit(queue, **LARGE), submit(queue, 1), submit(queue, 1)
    finish(bench, a, large, b, c)
    assert steps == [[a], [a], [large], [b, c]]


def test_tenants_take_turns_within_a_shared_step(queue, bench, steps):
    many, late = [submit(queue, 1) for _ in range(4)], submit(queue, 1, tenant="late")
    finish(bench, *many, late)
    assert steps[0] == [many[0], late, many[1]]


def test_a_job_is_left_to_a_free_replica(queue, bench, steps):
    a, b = submit(queue, 1), submit(queue, 1)
    bench.turn()
    queue.join("free", state="idle")
    bench.turn()
    assert (steps, queue.get(b).status) == ([[a]], "queued")
    finish(bench, a, b)


def test_a_shared_step_takes_no_more_than_half_of_the_free_memory(queue, bench, steps):
    ids = [submit(queue, 1) for _ in range(3)]
    (tokens,) = {need for (need,) in queue.sql("SELECT need_tokens FROM jobs")}
    units = dict(bytes_per_token=10_000, bytes_per_pixel=1)
    bench.enrol(capacity=Capacity(replica="small", memory=50_000 * tokens, reserved=0, **units))
    finish(bench, *ids)
    assert steps == [ids[:2], ids[2:]]


def test_interactive_jobs_pause_shared_bulk_jobs_but_cannot_hold_them_for_ever(queue, bench, steps):
    bulk = [submit(queue, priority="bulk") for _ in range(2)]
    until(lambda: bench.turn() or steps)
    urgent = [submit(queue, priority="interactive") for _ in range(2)]
    until(lambda: bench.turn() or len(steps) == 2)
    late = submit(queue, 1, priority="interactive")
    jobs = finish(bench, *bulk, *urgent, late)
    assert steps[:3] == [bulk, urgent, urgent] and sorted(steps[3:]) == [bulk, [late]]
    assert [bool(job.timings.paused) for job in jobs] == [True, True, False, False, False]


@pytest.mark.parametrize("fault", ["killed", "out of memory"])
def test_a_fault_costs_only_the_job_that_causes_it_when_alone(queue, bench, monkeypatch, fault):
    def step(*keys, real=bench.ranks.step):
        if any(key.startswith(guilty) for key in keys) and len(bench.outcomes(culprit)) < 2:
            bench.ranks.close()
            if fault == "out of memory":
                raise OutOfMemory("Rank 0 ran out of memory")
        return real(*keys)

    first, guilty, last = (submit(queue, 1) for _ in range(3))
    culprit = queue.get(guilty)
    monkeypatch.setattr(bench.ranks, "step", step)
    jobs = finish(bench, first, guilty, last)
    assert [(job.attempts, job.provenance.shared_steps) for job in jobs[::2]] == [(1, 0)] * 2
    assert [job.status for job in jobs[::2]] == ["succeeded"] * 2
    expected = {"killed": ("succeeded", 2), "out of memory": ("failed", 1)}
    assert (jobs[1].status, jobs[1].attempts) == expected[fault]


def test_a_stopping_worker_saves_every_job_of_a_shared_step(queue, bench, steps):
    ids = [submit(queue, 3) for _ in range(2)]
    until(lambda: bench.turn() or steps)
    bench.replica.drain(time.monotonic())
    bench.turn(2)
    bench.enrol()
    made = [job.provenance for job in finish(bench, *ids)]
    assert steps == [ids] * 3
    assert [(provenance.resumed_at_step, provenance.shared_steps) for provenance in made] == [
        (1, 3)
    ] * 2


def test_a_job_that_was_not_read_ahead_has_the_jobs_that_may_join_read_beside_it(queue, bench):
    first, *joining, last = (rollout(queue).id for _ in range(4))
    bench.turn()
    bench.preparer.read_ahead(bench.preparer.ending_soon.get_nowait())
    assert set(joining) <= set(bench.preparer.readers)
    bench.turn(2)
    assert bench.preparer.ending_soon.empty()
    finish(bench, first, *joining, last)


def test_nothing_is_read_ahead_for_a_job_that_none_can_join(queue, bench):
    job = rollout(queue).id
    queue.sql("UPDATE jobs SET need_tokens = 2049 WHERE id = :id RETURNING id", id=job)
    bench.turn()
    assert bench.preparer.ending_soon.empty()
    finish(bench, job)
