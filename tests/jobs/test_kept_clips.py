"""Sending rows again never renders a clip that the row already has, or has had."""

import json
from contextlib import closing

import pytest

from reelq.jobs.db import schema
from reelq.jobs.db.database import open_database
from reelq.jobs.errors import QueueFull
from reelq.jobs.settings import Settings
from reelq.spec.job import Tenant
from support.batches import Bench, rows
from support.queues import Queue


def job_ids(bench):
    return [row.job.id for row in bench.rows()]


def test_metadata_and_spelt_out_defaults_are_updated_in_place(bench):
    negative = {"avoid": "blur " * 100}
    bench.add(rows(4), negative_prompt=negative)
    bench.run("ok", "frozen")
    bench.retry(reseed=True)
    running, before = bench.queue.claim(bench.replica), bench.rows()

    edited = rows(4, metadata={"split": "val"}, crf=18, fps=24)
    assert bench.take(edited, negative_prompt=negative) == {"unchanged": 4, "updated": 4}
    assert bench.take(edited, negative_prompt=negative) == {"unchanged": 4}
    assert bench.end(running)
    for old, new in zip(before, bench.rows(), strict=True):
        assert (new.job.id, new.job.metadata) == (old.job.id, {"split": "val"})
        assert new.job.request.items() > old.job.request.items()
    assert bench.add(edited, negative_prompt={"avoid": "noise " * 100}) == (0, 4, 0)


def test_a_row_that_returns_to_a_request_gets_its_clip_back(bench):
    bench.add(rows(3))
    bench.do("close")
    bench.run("ok", "blank", "blank")
    bench.retry(reseed=True)
    bench.run("ok", "frozen")
    first = job_ids(bench)

    set_aside = {"superseded_clips": 3, "superseded_gpu_seconds": 3}
    assert bench.take(rows(3, fps=12)) == {"changed": 3} | set_aside
    bench.run("ok")
    running, second = bench.queue.claim(bench.replica), job_ids(bench)
    back = bench.take(rows(3, metadata={"take": 2}))
    assert (back["changed"], back["restored"], back["superseded_clips"]) == (3, 3, 1)
    assert job_ids(bench) == first and bench.rows()[0].job.metadata == {"take": 2}
    assert bench.counts() == {"succeeded": 2, "flagged": 1}
    assert not bench.end(running) and bench.queue.claim(bench.replica) is None
    assert bench.do("close").status == "completed"

    assert bench.take(rows(3, fps=12))["restored"] == 1
    assert job_ids(bench)[0] == second[0] and bench.counts() == {"succeeded": 1, "queued": 2}


def test_a_deleted_clip_is_not_restored(bench):
    bench.add(rows(2))
    bench.run("ok", "ok")
    first = job_ids(bench)
    bench.add(rows(1, fps=12))
    for job_id in first:
        bench.queue.service.delete(job_id, None)
    assert bench.take(rows(2)) == {"changed": 1, "added": 1, "redone": 1}
    assert bench.counts() == {"queued": 2}


@pytest.mark.parametrize("database", ["sqlite"])
def test_a_full_queue_does_not_hold_back_what_needs_no_job(queue):
    bench = Bench(queue, Tenant("small", max_queued=1))
    for fps in 10, 12:
        bench.add(rows(1, fps=fps))
        bench.run("ok")
    bench.add(rows(2, 1))
    with pytest.raises(QueueFull):
        bench.add(rows(1, fps=14))
    assert bench.take(rows(1, fps=10))["restored"] == 1


def test_a_dry_run_answers_as_the_real_call_and_changes_nothing(bench):
    def stored():
        return [
            bench.queue.sql(f"SELECT * FROM {name}") for name in ("jobs", "batch_rows", "batches")
        ]

    bench.add(rows(3))
    bench.run("ok", "ok")
    edited = [*rows(1, fps=12), *rows(2, 1, metadata={"a": 1}), *rows(4, 2)]
    before, expected = stored(), bench.take(edited, dry_run=True)
    assert stored() == before
    assert bench.take(edited) == expected
    assert expected == {"added": 1, "changed": 1, "unchanged": 2, "updated": 1} | {
        "superseded_clips": 1,
        "superseded_gpu_seconds": 1,
    }


@pytest.fixture
def upgraded(request, database, tmp_path):
    url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    db = open_database(Settings(data_dir=tmp_path, database_url=url))
    schema.upgrade(db, "0005")
    with closing(db), db.transaction() as connection:
        for statement in RELEASE_1:
            connection.exec_driver_sql(statement)
    queue = Queue(tmp_path, url)
    with closing(queue.service):
        yield queue


def test_a_batch_of_release_1_keeps_its_clips_after_the_upgrade(upgraded):
    bench = Bench(upgraded)
    assert bench.queue.sql("SELECT open FROM lanes") == [(False,)] and bench.do("flags") is None
    row = {"id": "r1", **REQUEST}
    assert bench.take([row | {"fps": 12}]) == {"unchanged": 1}
    assert bench.take([row | {"fps": 12, "metadata": {}}]) == {"unchanged": 1, "updated": 1}
    assert bench.take([row])["restored"] == 1
    assert bench.queue.sql("SELECT job_id, outcome FROM batch_rows") == [("job_a", "succeeded")]


# A completed batch whose one row was rendered, and then rendered again with `--fps 12`.
REQUEST = dict(prompt="A robot take 1", size="32x32", num_frames=5, num_inference_steps=2)
REQUEST |= dict(seed=1098511587, metadata={"scene": "lab"})
THEN = "'2026-01-01 00:00:00'"
RELEASE_1 = [
    "INSERT INTO lanes (pool, priority, tenant, batch) VALUES ('default', 'bulk', 'default', 'b')",
    f"""INSERT INTO batches (tenant, name, pool, lane_id, state, closed, total, superseded,
        succeeded, created_at, resumed_at, completed_at)
    VALUES ('default', 'b', 'default', 1, 'active', true, 1, 1, 1, {THEN}, {THEN}, {THEN})""",
    f"""INSERT INTO batch_rows VALUES (1, 0, '1/0/r1', 'r1', 0, 'a2fe6d953115e135668c315e1f3ad5fa',
        'job_b', 'succeeded', NULL, {THEN})""",
    *(
        f"""INSERT INTO jobs (id, status, lane_id, place, pool, priority, tenant, request,
            output_key, output, created_at, finished_at)
        VALUES ('{job_id}', 'succeeded', 1, 1, 'default', 'bulk', 'default',
            '{json.dumps(REQUEST | more | {"priority": "bulk"})}', 'key', '{{"checks": {{}}}}',
            {THEN}, {THEN})"""
        for job_id, more in [("job_a", {}), ("job_b", {"fps": 12.0})]
    ),
]
