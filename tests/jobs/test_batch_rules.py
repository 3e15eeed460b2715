"""The job layer's promises about batches, on SQLite and on Postgres."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from reelq.jobs.batches import control, intake
from reelq.jobs.db.tables import jobs
from reelq.jobs.errors import Conflict, QueueFull
from reelq.spec.batch import EstimateRequest
from reelq.spec.errors import InvalidRequest
from reelq.spec.job import Tenant
from support.batches import Bench, rows
from support.queues import TINY

HOOK = "https://example.com/hook"


@pytest.fixture
def bench(queue):
    return Bench(queue, webhook_url=HOOK)


def events(bench):
    sent = bench.queue.sql("SELECT type, data FROM deliveries ORDER BY id")
    assert {kind for kind, _ in sent} <= {"batch.completed"}
    return [json.loads(data) for _, data in sent]


def test_sending_rows_again_adds_only_what_is_missing_or_changed(bench):
    first = rows(4, metadata={"a": 1, "b": 2})
    assert bench.add(first) == (4, 0, 0)
    bench.run("ok")
    running = bench.queue.claim(bench.replica)
    old = [row.job for row in bench.rows()]
    assert {job.priority for job in old} == {"bulk"}

    edited = [row | {"fps": 12} for row in first[:3]]
    same = first[3] | {"metadata": {"b": 2, "a": 1}}
    assert bench.add([*rows(5, 4), same, *edited]) == (1, 3, 1)
    statuses = [bench.queue.get(job.id).status for job in old]
    assert statuses == ["succeeded", "cancelled", "cancelled", "queued"]
    assert not bench.end(running)
    assert bench.counts() == {"queued": 5}
    now = bench.rows()
    assert [row.id for row in now] == ["0", "1", "2", "3", "4"]
    assert [row.job.request["seed"] for row in now[:4]] == [job.request["seed"] for job in old]


def test_the_order_of_a_prompts_keys_is_a_change(bench):
    bench.add([{"id": "a", "prompt": {"x": 1, "y": 2}}])
    assert bench.add([{"id": "a", "prompt": {"y": 2, "x": 1}}]) == (0, 1, 0)
    assert list(bench.rows()[0].job.request["prompt"]) == ["y", "x"]


def test_one_bad_row_queues_none(bench):
    bad = [{"prompt": "A ball"}, {"id": 0, "prompt": "Twice"}, *rows(9, 8, fps=0)]
    with pytest.raises(InvalidRequest, match=r"rows\[2\]: id.*rows\[3\]: id.*rows\[4\]: fps"):
        bench.add(rows(2) + bad)
    assert bench.counts() == {}


def test_an_upload_that_is_not_the_tenants_queues_nothing(bench):
    with pytest.raises(InvalidRequest, match="image_0000"):
        bench.add([*rows(1), *rows(2, 1, input=f"image_{'0' * 32}")])
    assert bench.counts() == {}


def test_a_shared_negative_prompt_is_stored_once(bench):
    negative = {"avoid": "blur " * 1000}
    bench.add(rows(2), negative_prompt=negative)
    assert bench.add(rows(3, negative_prompt=negative)) == (1, 0, 2)
    bench.run("ranks_lost")
    bench.retry()
    assert [row.job.request["negative_prompt"] for row in bench.rows()] == [negative] * 3
    assert bench.queue.sql("SELECT count(*) FROM texts") == [(1,)]
    assert bench.queue.sql("SELECT max(length(request)) FROM jobs")[0][0] < 200


def test_racing_submitters_and_workers_leave_one_job_a_row(bench):
    def submit(fps):
        for start in range(0, 60, 10):
            bench.add(rows(start + 10, start, fps=fps))

    def work():
        for _ in range(40):
            if claim := bench.queue.claim(bench.replica):
                bench.end(claim)

    with ThreadPoolExecutor() as threads:
        tasks = [threads.submit(submit, fps) for fps in (10, 10, 20)]
        for task in [*tasks, threads.submit(work), threads.submit(work)]:
            task.result()
    counts = bench.counts()
    assert sorted(int(row.id) for row in bench.rows()) == list(range(60))
    unfinished = bench.queue.sql("SELECT count(*) FROM jobs WHERE finished_at IS NULL")
    assert unfinished == [(counts.get("queued", 0),)]


def test_one_webhook_comes_once_closed_and_ended(bench):
    bench.add(rows(2))
    bench.run("ok", "ranks_lost")
    assert events(bench) == [] and "still open" in bench.do("get").warnings[0]
    bench.add(rows(3))
    assert bench.do("close").status == "running" and events(bench) == []
    bench.run("ok")
    [event] = events(bench)
    assert (event["status"], event["counts"]["succeeded"], event["rows"]) == ("completed", 2, 3)

    bench.add(rows(3))
    assert bench.do("close").status == "completed" and len(events(bench)) == 1
    bench.retry()
    assert bench.do("get").status == "running"
    bench.run("ok")
    assert [event["counts"]["succeeded"] for event in events(bench)] == [2, 3]


def test_a_paused_batch_starts_nothing_and_holds_up_nobody(bench):
    bench.add(rows(3))
    running = bench.queue.claim(bench.replica)
    assert bench.do("set_paused", True).status == "paused"
    bench.add(rows(4))
    assert bench.end(running) and bench.queue.claim(bench.replica) is None
    single = bench.queue.submit(priority="bulk")
    assert bench.queue.run_next(bench.replica).id == single.id
    bench.do("set_paused", False)
    bench.run("ok")
    assert bench.counts() == {"succeeded": 2, "queued": 2}


def test_a_completed_batch_has_a_closed_lane_until_it_gets_work(bench):
    def is_open():
        return bench.queue.sql("SELECT open FROM lanes") == [(True,)]

    bench.add(rows(1))
    bench.run("ranks_lost")
    assert is_open()
    bench.do("close")
    bench.queue.join("another")
    bench.do("set_paused", True), bench.do("set_paused", False)
    assert not is_open()
    bench.retry()
    bench.run("ok")
    assert not is_open()
    bench.do("set_paused", True)
    bench.add(rows(2))
    assert not is_open()
    bench.do("set_paused", False)
    bench.run("ok")


@pytest.mark.parametrize("database", ["postgres"])
def test_a_batch_that_completes_while_it_gets_a_row_runs_that_row(bench, monkeypatch):
    bench.add(rows(1))
    bench.do("close")
    last, room = bench.queue.claim(bench.replica), intake.room
    monkeypatch.setattr(intake, "room", lambda *call: bench.end(last) and room(*call))
    bench.add(rows(2))
    assert bench.do("get").status == "running"
    bench.run("ok")


def test_cancelling_holds_at_once_and_upkeep_marks_the_rest(bench, monkeypatch):
    monkeypatch.setattr(control, "JOBS_A_SWEEP", 2)
    bench.add(rows(7))
    bench.run("ok")
    running = bench.queue.claim(bench.replica)
    assert bench.do("cancel").status == "cancelled"
    assert bench.counts() == {"succeeded": 1, "cancelled": 6}
    assert not bench.end(running) and bench.queue.claim(bench.replica) is None
    with pytest.raises(Conflict, match="batch retry b"):
        bench.add(rows(9))
    assert events(bench) == []
    assert [control.sweep_cancelled(bench.queue.db) for _ in range(3)] == [2, 1, 0]
    assert [event["status"] for event in events(bench)] == ["cancelled"]
    assert bench.queue.sql("SELECT count(*) FROM jobs WHERE finished_at IS NULL") == [(0,)]


def test_retry_takes_up_a_batch_that_is_half_cancelled(bench, monkeypatch):
    monkeypatch.setattr(control, "JOBS_A_SWEEP", 3)
    monkeypatch.setattr(intake, "MAX_ROWS_A_CALL", 2)
    bench.add(rows(5))
    bench.do("cancel")
    assert bench.retry().retried == 3
    assert control.sweep_cancelled(bench.queue.db) == 0
    bench.run(*["ok"] * 5)
    assert bench.do("get").status == "completed"


def test_failures_are_grouped_and_only_flagged_rows_are_reseeded(bench):
    bench.add(rows(5, seed=7))
    bench.run("ok", "blank", "out_of_memory", "frozen", "out_of_memory")
    assert bench.counts() == {"succeeded": 1, "flagged": 2, "failed": 2}
    assert [(c.code, c.rows) for c in bench.do("get").failures] == [
        ("out_of_memory", 2),
        ("blank", 1),
        ("frozen", 1),
    ]
    assert bench.retry().retried == 2
    assert bench.retry(reseed=True).retried == 2
    seeds = [row.job.request["seed"] for row in bench.rows()]
    assert seeds[::2] == [7, 7, 7] and len(set(seeds)) == 3
    assert bench.add(rows(5, seed=7)) == (0, 0, 5)  # The same file does not undo it.
    assert bench.counts() == {"succeeded": 1, "queued": 4}


def test_a_row_outlives_its_job_and_can_be_sent_again(bench):
    bench.add(rows(3))
    bench.run("ok")
    done, queued, last = (row.job.id for row in bench.rows())
    bench.do("close")
    bench.queue.service.delete(done, None)
    bench.queue.service.cancel(last, None)
    bench.queue.service.delete(queued, None)
    assert bench.counts() == {"deleted": 2, "cancelled": 1} and len(events(bench)) == 1
    assert bench.add(rows(3)) == (2, 0, 1)
    assert bench.counts() == {"queued": 2, "cancelled": 1}


def test_a_full_queue_takes_what_fits(queue):
    bench = Bench(queue, Tenant("small", max_queued=2))
    with pytest.raises(QueueFull, match="1 of these rows"):
        bench.add(rows(3))
    assert bench.add(rows(2, fps=12)) == (0, 2, 0)  # A changed row needs no new place.
    bench.run("ranks_lost", "ranks_lost")
    assert bench.add(rows(3, fps=12)) == (1, 0, 2)
    assert bench.retry().model_dump() == {"retried": 1, "left": 1}
    with pytest.raises(QueueFull):
        bench.retry()


def test_a_batch_never_runs_on_another_revision(queue):
    first, second = (TINY.model_copy(update={"revision": name}) for name in ("r1", "r2"))
    bench = Bench(queue, with_replica=False)
    assert bench.do("get").model is None
    bench.add(rows(2))
    queue.join(card=first)
    assert bench.do("get").revision == "r1"

    other = queue.join("other", card=second, rebind=True)
    bench.do("set_paused", True), bench.do("set_paused", False)
    assert queue.claim(other) is None
    assert "pinned to random:tiny at revision r1" in bench.do("get").warnings[-1]
    with pytest.raises(Conflict, match="pinned"):
        bench.add(rows(3))
    assert queue.claim(queue.join("again", card=first, rebind=True))


def test_rate_and_time_to_go_come_from_the_latest_clips(bench):
    bench.add(rows(6))
    assert bench.do("get").eta_seconds is None
    bench.run("ok", "frozen")
    hour_ago = datetime.now(UTC) - timedelta(hours=1)
    with bench.queue.db.connect() as connection:
        connection.execute(jobs.update().values(claimed_at=hour_ago))
    batch = bench.do("get")
    assert batch.rows_per_hour == pytest.approx(2, rel=0.05)
    assert batch.eta_seconds == pytest.approx(7200, rel=0.05)


def test_an_estimate_scales_what_the_pool_has_measured(bench):
    shape = {"size": "64x64", "num_frames": 9}
    requests = [{"prompt": "A", **shape}, {"prompt": "B", "size": "720p", "num_frames": 2001}]
    assert not bench.service.estimate("default", EstimateRequest(requests=requests)).measured
    bench.add(rows(1, **shape))
    bench.run("ok")
    estimate = bench.service.estimate("default", EstimateRequest(requests=requests))
    same, too_long = estimate.data
    assert estimate.measured and same.gpu_seconds == pytest.approx(1)
    assert same.bytes == bench.rows()[0].job.output.bytes
    assert "video tokens" in too_long.error.message
