"""When retention deletes the jobs of a batch."""

from datetime import timedelta

import pytest

from reelq.jobs.batches import control
from reelq.jobs.upkeep import retention
from support.api import http_to
from support.batches import DAY, Bench, rows


@pytest.fixture
def bench(new_queue):
    return Bench(new_queue(retention_days=1))


def test_all_jobs_of_a_batch_count_from_its_completion(bench):
    bench.add(rows(3))
    bench.run("ok", "ok")
    bench.add(rows(1, fps=12))  # Its first job is superseded.
    bench.queue.sql("UPDATE jobs SET finished_at = '2000-01-01' WHERE finished_at IS NOT NULL")
    bench.do("close")
    assert retention.retire(bench.queue.db, DAY) == 0
    bench.run("ok", "ok")
    assert retention.retire(bench.queue.db, DAY) == 0
    bench.age()
    assert [retention.retire(bench.queue.db, DAY, limit=3) for _ in range(3)] == [3, 1, 0]
    assert bench.counts() == {"deleted": 3} and bench.queue.sql("SELECT * FROM jobs") == []


def test_a_batch_that_gets_new_work_starts_its_retention_again(bench):
    for count in 1, 2:
        bench.add(rows(count))
        bench.do("close")
        bench.run(*["ok"] * count)
        assert retention.retire(bench.queue.db, DAY) == 0
        assert bench.expire() == count


def test_a_submission_that_overtakes_retention_keeps_the_clips(bench, monkeypatch):
    bench.add(rows(2))
    bench.do("close")
    bench.run("ok", "ok")

    def submit_first(*call):
        monkeypatch.undo()
        bench.add(rows(3))
        return control.changing(*call)

    monkeypatch.setattr(control, "changing", submit_first)
    assert bench.expire() == 0
    assert bench.counts() == {"succeeded": 2, "queued": 1}


def test_v1_tells_when_a_job_expires(bench):
    http = http_to(bench.queue.service)

    def expiry(job):
        return http.get(f"/v1/videos/{job.id}").json()["expires_at"]

    def a_day_after(moment):
        return int((moment + timedelta(days=1)).timestamp())

    single = bench.queue.submit(priority="bulk")
    bench.run("ok")
    assert expiry(single) == a_day_after(bench.queue.get(single.id).finished_at)
    bench.add(rows(1))
    bench.run("ok")
    [row] = bench.rows()
    assert expiry(row.job) is None
    bench.do("close")
    bench.age()
    assert expiry(row.job) == a_day_after(bench.do("get").completed_at)
