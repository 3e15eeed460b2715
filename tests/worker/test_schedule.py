"""The choice of a replica's next action, as tables from snapshots to actions."""

from types import SimpleNamespace

import pytest

from reelq.jobs.queue.sharing import SMALL_TOKENS, Vacancy
from reelq.spec.card import Capacity
from reelq.worker.schedule import (
    Abandon,
    ClaimNext,
    DecodeChunk,
    HandBack,
    JobSnapshot,
    Join,
    LendRank,
    Preempt,
    RestartRanks,
    SaveAll,
    SelfTest,
    Snapshot,
    StepActive,
    WaitForFinisher,
    WaitForStore,
    WaitWhileLent,
    next_action,
)

STEP = StepActive()
JOIN = Join(Vacancy("a", "normal", SMALL_TOKENS), otherwise=STEP)
PREEMPT = Preempt(("a",), otherwise=STEP)


def job(key="first", pool="a", priority="normal", tokens=100, deferrals=0, steps_left=5, **state):
    record = SimpleNamespace(pool=pool, priority=priority, need_tokens=tokens, deferrals=deferrals)
    return JobSnapshot(key, record, steps_left, **state)


def bulk(key="first", **state):
    return job(key, priority="bulk", **state)


def choose(*active, **state):
    return next_action(Snapshot(pools=("a", "b"), active=active, **state))


@pytest.mark.parametrize(
    ("state", "action"),
    [
        ({}, ClaimNext()),
        (dict(finisher_has_room=False), WaitForFinisher()),
        (dict(ranks_are_alive=False, finisher_has_room=False), RestartRanks()),
        (dict(trouble="No disk", ranks_are_alive=False), SelfTest("No disk")),
        (dict(store_is_proven=False, trouble="No disk"), WaitForStore()),
    ],
)
def test_a_replica_with_no_job_claims_only_when_all_is_well(state, action):
    assert choose(**state) == action


@pytest.mark.parametrize(
    ("active", "action"),
    [
        ([job()], STEP),
        ([job(), job("second")], STEP),
        ([job(), job("second", chunk_is_denoised=True)], DecodeChunk("second")),
        ([job(chunk_is_denoised=True, is_revoked=True)], Abandon("first")),
        ([job(chunk_is_denoised=True), job("second", is_revoked=True)], DecodeChunk("first")),
    ],
)
def test_a_job_that_cannot_step_is_dealt_with_before_the_others_step(active, action):
    assert choose(*active) == action


@pytest.mark.parametrize(
    "state",
    [
        dict(trouble="No disk"),
        dict(finisher_has_room=False),
        dict(is_stopping=True),
    ],
)
def test_a_replica_that_may_not_claim_still_steps_its_jobs(state):
    assert choose(bulk(), max_batch=2, pools_to_preempt={"a"}, **state) == STEP


@pytest.mark.parametrize(
    ("active", "waiting_in", "action"),
    [
        ([bulk()], {"a"}, PREEMPT),
        ([bulk()], set(), STEP),
        ([job()], {"a"}, STEP),
        ([bulk()], {"b"}, STEP),
        ([bulk(pool="b")], {"b", "a"}, Preempt(("a", "b"), otherwise=STEP)),
        ([bulk(deferrals=3)], {"a"}, STEP),
        ([bulk(step_seconds=1, owed_seconds=1)], {"a"}, PREEMPT),
        ([bulk(), bulk("second", step_seconds=1, owed_seconds=2)], {"a"}, STEP),
        ([bulk(steps_left=0, chunk_is_denoised=True)], {"a"}, DecodeChunk("first")),
        ([bulk(chunk_is_denoised=True)], {"a"}, Preempt(("a",), DecodeChunk("first"))),
    ],
)
def test_which_jobs_are_preempted(active, waiting_in, action):
    assert choose(*active, pools_to_preempt=waiting_in) == action


@pytest.mark.parametrize(
    ("active", "state", "action"),
    [
        ([job()], {}, JOIN),
        ([job(step_seconds=1)], {}, JOIN),
        ([job(), job("second")], {}, STEP),
        ([job()], dict(join_is_due=False), STEP),
        ([job(tokens=SMALL_TOKENS + 1)], {}, STEP),
        ([job(deferrals=1)], {}, STEP),
        ([job(chunk_is_denoised=True)], {}, DecodeChunk("first")),
        ([job()], dict(paused=(bulk("paused"),)), JOIN),
        ([job(step_seconds=1)], dict(paused=(bulk("paused"),)), STEP),
    ],
)
def test_when_another_job_may_join(active, state, action):
    assert choose(*active, max_batch=2, **state) == action


def test_paused_jobs_take_memory_from_a_job_that_would_join():
    units = dict(bytes_per_token=1, bytes_per_pixel=1)
    state = dict(max_batch=2, capacity=Capacity(replica="small", memory=1000, reserved=0, **units))
    alone = choose(job(), **state)
    beside_paused = choose(job(), paused=(bulk("paused", tokens=70),), **state)
    assert alone.vacancy.most_tokens - beside_paused.vacancy.most_tokens == 70


def test_preempting_goes_before_joining():
    join = Join(Vacancy("a", "bulk", SMALL_TOKENS), otherwise=STEP)
    assert choose(bulk(), max_batch=2, pools_to_preempt={"a"}) == Preempt(("a",), otherwise=join)


@pytest.mark.parametrize(
    ("active", "seconds", "action"),
    [
        ([job(step_seconds=1)], 6, STEP),
        ([job(step_seconds=1)], 4, HandBack("first")),
        ([job(step_seconds=1), job("second", step_seconds=2)], 6, HandBack("second")),
        ([job()], -1, HandBack("first")),
        ([job(steps_left=0, chunk_is_denoised=True)], -1, DecodeChunk("first")),
    ],
)
def test_before_a_deadline_all_jobs_are_saved_and_late_ones_handed_back(active, seconds, action):
    assert choose(*active, is_stopping=True, seconds_until_stop=seconds) == SaveAll(then=action)


@pytest.mark.parametrize(
    ("loan", "state", "action"),
    [
        ("wanted", {}, LendRank()),
        ("wanted", dict(active=(bulk(),), pools_to_preempt={"a"}), LendRank()),
        ("wanted", dict(active=(bulk(owed_seconds=3, step_seconds=2),)), STEP),
        ("wanted", dict(active=(job(),), max_batch=2), STEP),
        (
            "wanted",
            dict(active=(bulk(steps_left=0, chunk_is_denoised=True),)),
            DecodeChunk("first"),
        ),
        ("lent", {}, WaitWhileLent()),
        ("lent", dict(active=(bulk(chunk_is_denoised=True),)), WaitWhileLent()),
        ("lent", dict(active=(bulk(is_revoked=True),)), Abandon("first")),
        ("lent", dict(active=(bulk(),), seconds_until_stop=9), SaveAll(WaitWhileLent())),
    ],
)
def test_a_rank_is_lent_when_its_jobs_may_pause_and_then_takes_no_step(loan, state, action):
    assert next_action(Snapshot(pools=("a",), loan=loan, **state)) == action
