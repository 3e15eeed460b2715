"""Which replica takes a job when a pool has several layouts: the pure choice, and real claims."""

import random
from dataclasses import replace

import pytest

from reelq.jobs.fleet import replicas
from reelq.jobs.fleet.dispatch import CROWD, Candidate, Waiting, jobs_for
from reelq.jobs.fleet.pace import Pace, record_pace
from reelq.jobs.queue import scheduling, transitions
from reelq.jobs.stats.ledger import Meter
from reelq.spec.card import Capacity
from reelq.spec.job import PRIORITIES

WIDE, NARROW = Candidate("wide", 4, idle=True), Candidate("narrow", 1, idle=True)
SECONDS = {"wide": 50, "narrow": 180}
SMALL = Capacity(replica="small", memory=5000, reserved=0, bytes_per_token=1, bytes_per_pixel=1)
LARGE = SMALL.model_copy(update={"replica": "large", "memory": 50_000})


def dealt(fleet, waiting):
    """The ids of the jobs that each replica finds to be its own."""
    return {
        one.id: list(jobs_for(one, [r for r in fleet if r is not one], waiting)) for one in fleet
    }


def several(priority, count, **fields):
    return [Waiting(str(number), priority, SECONDS, **fields) for number in range(count)]


@pytest.mark.parametrize(
    ("free_in", "count", "to_narrow"), [(1, 1, []), (129, 1, []), (131, 1, ["0"]), (1, 5, ["3"])]
)
def test_an_interactive_job_goes_where_it_ends_soonest(free_in, count, to_narrow):
    wide = replace(WIDE, idle=False, free_in=free_in)
    assert dealt([wide, NARROW], several("interactive", count))["narrow"] == to_narrow


def test_bulk_jobs_go_narrow_first_and_normal_ones_wide_first_but_neither_waits():
    assert dealt([WIDE, NARROW], several("bulk", 1)) == {"wide": [], "narrow": ["0"]}
    assert dealt([WIDE, NARROW], several("bulk", 2))["wide"] == ["1"]
    assert dealt([WIDE, NARROW], several("normal", 1))["narrow"] == []
    assert dealt([replace(WIDE, idle=False), NARROW], several("normal", 1))["narrow"] == ["0"]


def test_a_job_is_not_left_for_ever_to_a_replica_that_does_not_take_it():
    assert dealt([WIDE, NARROW], several("interactive", 1, waited=180))["narrow"] == []
    assert dealt([WIDE, NARROW], several("interactive", 1, waited=190))["narrow"] == ["0"]


def test_some_idle_replica_always_takes_the_first_job_and_only_one_that_can_hold_it():
    chance = random.Random(20)
    for _ in range(300):
        fleet = [Candidate(str(n), chance.choice([1, 2, 4]), True) for n in range(4)]
        waiting = [
            Waiting(
                str(number),
                chance.choice(PRIORITIES),
                {
                    one.id: chance.choice([1, 2])
                    for one in chance.sample(fleet, chance.randint(1, 4))
                },
            )
            for number in range(5)
        ]
        own = dealt(fleet, waiting)
        assert any("0" in ids for ids in own.values())
        assert all(name in waiting[int(id)].seconds for name, ids in own.items() for id in ids)


@pytest.fixture
def pair(queue):
    """A wide and a narrow replica, of two workers, which count as idle however slow the test is."""
    joined = [
        queue.join("wide", layout="tp4", gpus=4, state="idle", capacity=LARGE),
        queue.join("narrow", state="idle", capacity=SMALL),
    ]
    queue.sql("UPDATE replicas SET seen_at = :later, live_until = :later", later="2999-01-01")
    return joined


def measured(queue, replica, job, seconds):
    [(work,)] = queue.sql("SELECT work FROM jobs WHERE id = :id", id=job.id)
    record_pace(queue.db, replica, "default", Pace(work, seconds, 0))


def test_a_bulk_job_on_the_wide_replica_is_paused_while_the_narrow_one_idles(queue, pair):
    wide, narrow = pair
    first = queue.submit(priority="bulk")
    assert queue.claim(wide) is None
    queue.submit(priority="bulk")
    assert queue.claim(wide).job.id != first.id
    queue.service.cancel(first.id, None)
    measured(queue, wide, first, 500), measured(queue, narrow, first, 1800)
    urgent = queue.submit(priority="interactive")
    assert queue.claim(narrow) is None
    assert scheduling.pools_to_preempt(queue.db, narrow) == set()
    assert scheduling.pools_to_preempt(queue.db, wide) == {"default"}
    assert queue.claim(wide, preempting_in=["default"]).job.id == urgent.id
    # The wide one ends two more at 1,000 and 1,500 s. The narrow one is quicker for the next.
    *_, third = (queue.submit(priority="interactive") for _ in range(3))
    assert queue.claim(narrow).job.id == third.id


def test_the_times_of_jobs_of_that_size_decide_and_not_the_number_of_gpus(queue, pair):
    wide, narrow = pair
    small = queue.submit(priority="interactive")
    measured(queue, wide, small, 300), measured(queue, narrow, small, 200)
    assert queue.claim(wide) is None
    queue.complete(queue.claim(narrow).ticket)
    long = queue.submit(priority="interactive", num_inference_steps=100)
    assert queue.claim(narrow) is None and queue.claim(wide).job.id == long.id


@pytest.mark.parametrize(
    "going",
    [
        "UPDATE replicas SET seen_at = '2000-01-01' WHERE worker = 'wide'",
        "UPDATE replicas SET state = 'stopping' WHERE worker = 'wide'",
        "UPDATE replicas SET state = 'unwell' WHERE worker = 'wide'",
        "INSERT INTO drains VALUES ('wide')",
    ],
)
def test_no_job_waits_for_a_replica_that_has_gone(queue, pair, going):
    _, narrow = pair
    job = queue.submit(priority="interactive")
    measured(queue, narrow, job, 1800)
    assert queue.claim(narrow) is None
    queue.sql(going)
    assert queue.claim(narrow).job.id == job.id


def test_no_job_is_left_to_a_replica_that_is_too_small_or_prefers_another_pool(queue, pair):
    wide, narrow = pair
    large = queue.submit(priority="bulk", size="128x128")
    assert queue.claim(wide).job.id == large.id
    queue.sql("UPDATE replicas SET home = 'other' WHERE worker = 'wide'")
    queue.sql("UPDATE jobs SET pool = 'other'")
    urgent = queue.submit(priority="interactive")
    measured(queue, narrow, urgent, 1e6)
    assert queue.claim(narrow).job.id == urgent.id


@pytest.mark.parametrize("database", ["sqlite"])
def test_a_backlog_fills_the_wide_replica_too(queue, pair):
    first, *_ = [queue.submit(priority="bulk") for _ in range(CROWD)]
    assert queue.claim(pair[0]).job.id == first.id


def test_a_job_that_another_replica_has_just_claimed_does_not_hide_its_lane(
    queue, pair, monkeypatch
):
    def lose_the_race(*arguments, claim=transitions.claim):
        monkeypatch.undo()
        queue.service.cancel(first.id, None)
        return claim(*arguments)

    first, second = (queue.submit(priority="interactive") for _ in range(2))
    monkeypatch.setattr(transitions, "claim", lose_the_race)
    assert queue.claim(pair[0]).job.id == second.id


def test_each_layout_is_woken_and_has_its_own_uptime(queue, pair):
    assert sorted(replicas.wake(queue.db, "default", 1)) == ["narrow", "wide"]
    Meter(queue.db, pair).record_uptime()
    query = "SELECT layout, node_gpus, gpu_seconds FROM ledger ORDER BY layout"
    narrow, wide = queue.sql(query)
    assert (narrow[:2], wide) == (("single", 5), ("tp4", 5, pytest.approx(4 * narrow[2])))
