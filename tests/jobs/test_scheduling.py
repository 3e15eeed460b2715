from collections import Counter

import pytest

from reelq.jobs.fleet import replicas, workers
from reelq.jobs.fleet.pace import Pace, record_pace
from reelq.jobs.queue import eta, scheduling, transitions
from reelq.spec.cost import flops
from reelq.spec.request import JobRequest
from reelq.spec.resolve import resolve
from support.queues import TINY
from support.service import until


def fill(queue, count, **fields):
    return [queue.submit(**fields).id for _ in range(count)]


def move_to_batch(queue, ids, batch):
    lane = scheduling.open_lane(queue.db, "default", "normal", "default", batch)
    for id in ids:
        queue.sql("UPDATE jobs SET lane_id = :lane WHERE id = :id", lane=lane, id=id)
    return lane


def test_priority_comes_first_and_then_age(queue):
    replica = queue.join()
    bulk, normal, urgent = (fill(queue, 2, priority=p) for p in ("bulk", "normal", "interactive"))
    assert [queue.run_next(replica).id for _ in range(6)] == urgent + normal + bulk


def test_tenants_share_gpu_seconds_and_not_jobs(queue):
    replica, cost = queue.join(), {"long": 10.0, "short": 1.0}
    fill(queue, 10, tenant="long"), fill(queue, 50, tenant="short")
    turns = Counter(queue.run_next(replica, lambda job: cost[job.tenant]).tenant for _ in range(44))
    assert turns == {"long": 4, "short": 40}


def test_replicas_that_claim_together_serve_different_tenants(queue):
    fill(queue, 4, tenant="a"), fill(queue, 4, tenant="b")
    claims = [queue.claim(queue.join(f"w{n}")) for n in range(4)]
    assert Counter(claim.job.tenant for claim in claims) == {"a": 2, "b": 2}


def test_a_tenant_banks_no_credit_while_it_is_away(queue):
    replica = queue.join()
    queue.submit(tenant="away"), queue.run_next(replica)
    fill(queue, 30, tenant="steady")
    for _ in range(20):
        queue.run_next(replica)
    fill(queue, 10, tenant="away")
    turns = Counter(queue.run_next(replica).tenant for _ in range(10))
    assert turns == {"away": 5, "steady": 5}


def test_a_tenant_owes_nothing_for_time_that_nobody_wanted(queue):
    replica = queue.join()
    queue.submit(tenant="early"), queue.submit(tenant="late")
    fill(queue, 19, tenant="early")
    for _ in range(21):
        queue.run_next(replica)
    fill(queue, 10, tenant="late")
    queue.run_next(replica), queue.run_next(replica)
    fill(queue, 10, tenant="early")
    turns = Counter(queue.run_next(replica).tenant for _ in range(10))
    assert turns["early"] in (4, 5)  # Its last job still counts.


def test_batches_share_their_tenants_turns_and_win_it_no_more(queue):
    replica = queue.join()
    first, second = (move_to_batch(queue, fill(queue, 10), name) for name in "ab")
    fill(queue, 10, tenant="other")
    turns = Counter(queue.run_next(replica).lane_id for _ in range(16))
    assert (turns.pop(first), turns.pop(second), *turns.values()) == (4, 4, 8)


def test_a_closed_lane_waits(queue):
    replica, lane = queue.join(), move_to_batch(queue, fill(queue, 2), "paused")
    queue.sql("UPDATE lanes SET open = false WHERE id = :lane", lane=lane)
    assert queue.claim(replica) is None


@pytest.mark.parametrize(("share", "turns"), [(0, 0), (0.25, 10)])
def test_bulk_jobs_get_their_minimum_share(queue, share, turns):
    replica = queue.join()
    fill(queue, 15, priority="bulk"), fill(queue, 41)
    ran = Counter(queue.run_next(replica, bulk_share=share).priority for _ in range(41))
    assert ran["bulk"] == turns


def test_a_replica_lends_only_idle_time_to_its_later_pools(queue):
    replica = queue.join(pool_names=("own", "lent"))
    lent, own = (
        queue.submit(pool="lent", priority="interactive"),
        queue.submit(pool="own", priority="bulk"),
    )
    assert [queue.run_next(replica).id for _ in range(2)] == [own.id, lent.id]


def test_a_pause_is_asked_for_only_while_no_replica_is_free(queue):
    busy, other = queue.join("busy"), queue.join("other", state="idle")
    queue.submit()
    urgent = queue.submit(priority="interactive")
    replicas.report(queue.db, other, "idle")
    assert scheduling.pools_to_preempt(queue.db, busy) == set()
    replicas.report(queue.db, other, "busy")
    assert scheduling.pools_to_preempt(queue.db, busy) == {"default"}
    assert queue.claim(busy, preempting_in=["default"]).job.id == urgent.id
    assert queue.claim(other, preempting_in=["default"]) is None
    assert scheduling.pools_to_preempt(queue.db, busy) == set()


def test_wake_ups_go_to_idle_replicas_and_never_pile_up(queue):
    queue.join("busy"), queue.join("elsewhere", ("other",), state="idle")
    queue.join("idle", state="idle")
    assert replicas.wake(queue.db, "default", 1000) == ["idle"]
    assert replicas.wake(queue.db, "default", 1000) == []


def test_queue_positions_foretell_the_order(queue):
    replica = queue.join()
    ids = fill(queue, 2, priority="bulk") + fill(queue, 3, tenant="a") + fill(queue, 2, tenant="b")
    ids += fill(queue, 1, priority="interactive")
    queue.service.cancel(ids.pop(3), None)
    positions = {id: queue.get(id).queue_position for id in ids}
    assert [positions[queue.run_next(replica).id] for _ in ids] == [1, 2, 3, 4, 5, 6, 7]


def test_a_long_queue_still_gives_positions(queue, monkeypatch):
    monkeypatch.setattr(eta, "SHORT_QUEUE", 5)
    replica, ids = queue.join(), fill(queue, 12)
    queue.run_next(replica), queue.run_next(replica)
    until(lambda: queue.get(ids[-1]).queue_position == 10, seconds=20)


def test_eta_scales_measured_times_by_the_work_ahead(queue):
    replica = queue.join()
    assert queue.submit().eta_seconds is None
    usual, long = (
        flops(resolve(JobRequest(prompt="a", num_frames=n), TINY), TINY) for n in (9, 33)
    )
    record_pace(queue.db, replica, "default", Pace(usual, busy_seconds=10, finish_seconds=1))
    ticket = queue.claim(replica).ticket
    transitions.heartbeat(queue.db, ticket, 60, step=2, gpu_seconds=5)  # The job has 4.
    job = queue.submit(num_frames=33)
    expected = pytest.approx(5 + 10 * long / usual + 1, abs=0.01)
    until(lambda: queue.get(job.id).eta_seconds == expected, seconds=20)
    assert queue.get(ticket.job_id).eta_seconds == 5 + 1


def test_every_priority_gets_its_least_share_under_interactive_load(queue):
    replica = queue.join()
    fill(queue, 18, priority="bulk"), fill(queue, 15), fill(queue, 40, priority="interactive")
    ran = Counter(queue.run_next(replica, bulk_share=0.25).priority for _ in range(65))
    assert ran == {"bulk": 16, "normal": 12, "interactive": 37}


def test_normal_jobs_get_their_share_while_a_bulk_job_is_paused(queue):
    replica = queue.join()
    fill(queue, 5), fill(queue, 5, priority="bulk"), fill(queue, 10, priority="interactive")
    options = dict(preempting_in=["default"], bulk_share=0.5)
    ran = Counter(queue.run_next(replica, **options).priority for _ in range(9))
    assert ran == {"normal": 2, "interactive": 7}


def test_a_drain_outlasts_a_silence(queue):
    replica, job = queue.join(), queue.submit()
    workers.set_drained(queue.db, replica.worker, True)
    queue.sql("UPDATE replicas SET live_until = '2020-01-01 00:00:00.000000'")
    assert replicas.forget_long_lost(queue.db) == 1
    assert queue.claim(replica) is None
    replicas.report(queue.db, replica, "idle")
    assert (queue.claim(replica), workers.describe(queue.db).data[0].drain) == (None, "drained")
    workers.set_drained(queue.db, replica.worker, False)
    assert queue.claim(replica).job.id == job.id


def test_long_and_short_queues_agree_on_positions(queue, monkeypatch):
    queue.join()
    lengths = {"a": 1, "b": 4, "c": 7}
    ids = {tenant: fill(queue, length, tenant=tenant) for tenant, length in lengths.items()}
    fill(queue, 2, priority="interactive"), fill(queue, 2, priority="bulk")
    positions = []
    for short in (500, 5):
        monkeypatch.setattr(eta, "SHORT_QUEUE", short)
        queue.service.etas = eta.EtaEstimator(queue.db)
        positions.append([queue.get(id).queue_position for id in ids["c"]])
    assert positions == [[5, 7, 9, 11, 12, 13, 14]] * 2
