"""Usage: what the ledger and the rollups make of jobs, on both databases."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from reelq.jobs.db.tables import jobs, ledger
from reelq.jobs.queue import transitions
from reelq.jobs.stats import depth, latencies, rollups
from reelq.jobs.stats.buckets import Timeline
from reelq.jobs.stats.query import StatsRequest, stats
from reelq.spec.job import Timings
from support.queues import AT_ONCE, CRASH, OUTPUT, result_at

HOUR = timedelta(hours=1)
CLIP_SECONDS = OUTPUT["num_frames"] / OUTPUT["fps"]


def ask(queue, back=HOUR, only=None, **options):
    now = queue.db.time()
    return stats(
        queue.db, StatsRequest(Timeline.covering(now - back, now, now), only or {}, **options)
    )


def enter(queue, kind, began_at, ended_at, **columns):
    key = dict(pool="default", layout="single", tenant="", batch="", home="default", node_gpus=1)
    with queue.db.connect() as connection:
        entry = key | dict(kind=kind, began_at=began_at, ended_at=ended_at) | columns
        connection.execute(ledger.insert().values(entry))


def was_up(queue, gpu_seconds, **columns):
    now = queue.db.time()
    enter(queue, "uptime", now - timedelta(seconds=100), now, gpu_seconds=gpu_seconds, **columns)


def succeed(queue, replica, gpu_seconds, output=OUTPUT, **timings):
    ticket = queue.claim(replica).ticket
    result = result_at("key", output, timings)
    assert transitions.complete(queue.db, ticket, result, gpu_seconds)
    return ticket


def test_every_gpu_second_is_accounted_for_also_once_the_jobs_are_gone(queue):
    replica = queue.join()
    was_up(queue, 100)
    ids = [queue.submit("ann").id]
    transitions.fail(queue.db, queue.claim(replica).ticket, CRASH, 7, AT_ONCE)
    transitions.hand_back(queue.db, queue.claim(replica).ticket, 3)
    ticket = succeed(queue, replica, 20, denoise=18)
    transitions.complete(queue.db, ticket, result_at("key"), 20)  # This repeats the call.
    ids.append(queue.submit("bob").id)
    succeed(queue, replica, 10, OUTPUT | {"checks": {"frozen": True}}, denoise=9)
    ids.append(queue.submit("bob").id)
    transitions.fail(queue.db, queue.claim(replica).ticket, CRASH, 5, None)
    ids.append(queue.submit("bob").id)
    transitions.heartbeat(queue.db, queue.claim(replica).ticket, 30, 1, 4)
    assert ask(queue).gpu_seconds.running == pytest.approx(4)
    transitions.delete(queue.db, ids)

    before = ask(queue, group_by="tenant", node_price=36)
    assert rollups.fold(queue.db) > 0 and queue.sql("SELECT 1 FROM ledger") == []
    for found in (before, ask(queue, group_by="tenant", node_price=36)):
        assert found.gpu_seconds.model_dump() == pytest.approx(
            dict(succeeded=30, failed=12, handed_back=3, cancelled=4, running=0, idle=51, total=100)
        )
        assert found.jobs.model_dump() == dict(succeeded=1, flagged=1, failed=1, cancelled=1)
        assert [failure.model_dump() for failure in found.failures] == [
            dict(code="ranks_lost", jobs=1, attempts=2)
        ]
        assert (found.video_seconds, found.cost) == (CLIP_SECONDS, pytest.approx(1))
        assert found.video_seconds_per_node_hour == pytest.approx(CLIP_SECONDS * 36)
        costs = {group.name: group.cost for group in found.groups}
        assert costs == pytest.approx({None: 0.51, "ann": 0.3, "bob": 0.19})
        assert found.groups[1].latency["denoise"].p50 == pytest.approx(18, rel=0.025)
    assert ask(queue, only={"tenant": "bob"}).gpu_seconds.total == pytest.approx(19)
    for days in (2, 30, 400):
        assert ask(queue, timedelta(days)).gpu_seconds.total == pytest.approx(100)


def test_lent_time_is_not_idle_time_of_the_lender(queue):
    replica = queue.join(pool_names=("own", "default"))
    was_up(queue, 100, pool="own")
    queue.submit()
    succeed(queue, replica, 30)
    groups = ask(queue, group_by="pool").groups
    assert [(g.name, g.gpu_seconds.idle, g.gpu_seconds.total) for g in groups] == [
        ("own", pytest.approx(70), pytest.approx(70)),
        ("default", 0, pytest.approx(30)),
    ]


def test_a_long_attempt_is_spread_over_its_minutes_and_a_node_is_all_its_gpus(queue):
    start = queue.db.time().replace(second=0, microsecond=0) - timedelta(minutes=10)
    began, ended = start + timedelta(seconds=30), start + timedelta(seconds=135)
    eight = dict(node_gpus=8)
    enter(queue, "uptime", start, start + timedelta(minutes=3), gpu_seconds=8 * 180, **eight)
    enter(queue, "attempt", began, ended, tenant="a", outcome="failed", gpu_seconds=420, **eight)
    rollups.fold(queue.db)
    found = ask(queue)
    used = [(p.gpu_seconds.failed, p.gpu_seconds.idle) for p in found.series if p.node_hours]
    assert used == [(120, 360), (240, 240), (60, 420)]
    assert found.node_hours == pytest.approx(3 / 60)


def test_an_image_earns_no_video_seconds(queue):
    queue.submit()
    succeed(queue, queue.join(), 1, OUTPUT | {"num_frames": 1})
    assert (ask(queue).jobs.succeeded, ask(queue).video_seconds) == (1, 0)


def test_folds_and_readers_at_once_count_each_entry_once(queue):
    def work(number):
        was_up(queue, 1)
        rollups.fold(queue.db)
        return ask(queue).gpu_seconds.total

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(work, range(16))) == pytest.approx(16)


def test_old_minutes_and_hours_go_and_days_stay(queue):
    then = queue.db.time() - timedelta(days=200)
    enter(queue, "uptime", then, then, gpu_seconds=5)
    rollups.fold(queue.db)
    assert sorted(queue.sql("SELECT step FROM rollups")) == [("day",), ("month",)]
    found = stats(queue.db, StatsRequest(Timeline.covering(then, then + HOUR, queue.db.time())))
    assert (found.step, found.gpu_seconds.idle) == ("day", 5)


def test_depth_counts_exactly_until_lanes_are_too_long_to_count(queue, monkeypatch):
    jobs = [queue.submit("ann") for _ in range(5)]
    queue.submit("bob")
    queue.service.cancel(jobs[2].id, None)
    queue.claim(queue.join())
    queue.sql("UPDATE lanes SET open = false WHERE tenant = 'bob'")
    found = ask(queue)
    assert (found.depth.queued, found.depth.paused, found.depth.running) == (3, 1, 1)
    assert (
        0 < found.depth.oldest_wait_seconds < (queue.db.time() - jobs[1].created_at).total_seconds()
    )
    monkeypatch.setattr(depth, "MOST_COUNTED", 2)
    assert ask(queue).depth.queued == 4  # The cancelled one is counted too.


def test_percentiles_are_within_their_stated_error_however_they_were_merged():
    chance = random.Random(1)
    seconds = [chance.lognormvariate(3, 2) for _ in range(3000)]
    parts = [latencies.of_job({"total": total}) for total in seconds]
    found = latencies.percentiles([latencies.compacted(parts[:1000]), *parts[1000:]])["total"]
    exact = np.percentile(seconds, [50, 95, 99], method="inverted_cdf")
    assert [found.p50, found.p95, found.p99] == pytest.approx(exact, rel=0.025)


def test_stored_histograms_keep_their_meaning():
    assert set(latencies.STAGES) == set(Timings.model_fields)
    found = latencies.percentiles([bytes.fromhex("180802000000")])
    assert {stage: latency.p50 for stage, latency in found.items()} == {"denoise": 187.1}


@pytest.mark.parametrize(
    ("since", "until", "step", "steps"),
    [
        ("2027-03-10T11:00:30", "2027-03-10T12:00:30", "minute", 61),
        ("2027-03-01T11:00", "2027-03-01T12:00", "hour", 1),
        ("2027-02-01", "2027-03-01", "day", 28),
        ("2026-01-31", "2027-03-10", "month", 15),
    ],
)
def test_a_window_takes_the_finest_step_that_it_can(since, until, step, steps):
    since, until = (datetime.fromisoformat(text).replace(tzinfo=UTC) for text in (since, until))
    window = Timeline.covering(since, until, datetime(2027, 3, 10, 12, 0, 30, tzinfo=UTC))
    assert (window.step, len(window.starts)) == (step, steps)
    assert window.starts[0] <= since and until <= window.until


def test_the_time_of_a_killed_worker_stays_in_the_minutes_when_it_ran(queue):
    queue.submit()
    transitions.heartbeat(queue.db, queue.claim(queue.join()).ticket, 30, 1, 5)
    killed = queue.db.time() - timedelta(minutes=8)
    with queue.db.connect() as connection:
        earlier = dict(claimed_at=killed - timedelta(seconds=5), busy_until=killed)
        connection.execute(jobs.update().values(lease_until=killed, **earlier))
    running = ask(queue)
    transitions.expire_leases(queue.db, AT_ONCE)
    for found in (running, ask(queue)):
        busy = [point.start for point in found.series if point.gpu_seconds.total]
        assert max(busy) <= killed and found.gpu_seconds.total == pytest.approx(5)
