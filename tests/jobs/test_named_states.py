"""Migration 0018, on rows in each of the states that were once encoded in other columns."""

import json
from contextlib import closing

import pytest
import sqlalchemy as sa

from reelq.jobs import history
from reelq.jobs.db import schema
from reelq.jobs.db.database import open_database
from reelq.jobs.queue import upsampling, views
from reelq.jobs.queue.upsampling import Upsampled
from reelq.jobs.settings import Settings
from support.queues import Queue

PAST, FUTURE = "2020-01-01 00:00:00.000000", "2999-01-01 00:00:00.000000"
OUTAGE = "Waiting to upsample the prompt. The endpoint answered 401"
ANSWER = '{"temporal_caption":"A red car"}'
NAMES = [
    "leased",
    "unasked",
    "postponed",
    "upsampled",
    "backing_off",
    "refused",
    "cancelled",
    "running",
    "failed",
    "first_retry",
    "second_retry",
    "keyed",
]
ID = {name: f"job_{number:028x}" for number, name in enumerate(NAMES, 1)}
ENDED = dict(finished_at=PAST)
# Each has the columns that schema 0017 gave such a job. `set_aside` ones awaited their prompt.
OLD_JOBS = {
    "leased": dict(set_aside=True, not_before=FUTURE),
    "unasked": dict(set_aside=True),
    "postponed": dict(set_aside=True, not_before=PAST, deferrals=9, error_message=OUTAGE),
    "upsampled": dict(upsampling="answered", upsampled_prompt=ANSWER),
    "backing_off": dict(attempt=3, attempts=1, deferrals=2, not_before=FUTURE),
    "refused": dict(
        set_aside=True, status="failed", error_code="upsampling_failed", error_message="No", **ENDED
    ),
    "cancelled": dict(set_aside=True, status="cancelled", error_message=OUTAGE, **ENDED),
    "running": dict(status="running", attempt=2, attempts=1, lease_until=FUTURE),
    "failed": dict(status="failed", error_code="ranks_lost", error_message="Lost", **ENDED),
    "first_retry": dict(status="cancelled", idempotency_key=f"retry of {ID['failed']}", **ENDED),
    "second_retry": dict(idempotency_key=f"retry of {ID['first_retry']}"),
    "keyed": dict(idempotency_key="retry of yesterday's job"),
}


def old_row(name, set_aside=False, **columns):
    row = dict(id=ID[name], status="queued", lane_id=1, place=NAMES.index(name) + 1)
    row |= dict(pool="default", priority="normal", tenant="default", created_at=PAST)
    row["request"] = json.dumps({"prompt": "A car", "seed": 1})
    if set_aside:
        row["place"] -= 2**62
        row["upsampling"] = ID[name]
    return row | columns


@pytest.fixture
def upgraded(request, database, tmp_path):
    url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    db = open_database(Settings(data_dir=tmp_path, database_url=url))
    schema.upgrade(db, "0017")
    lane = dict(pool="default", priority="normal", tenant="default")
    rows = [("shares", lane), ("lanes", lane | {"batch": ""})]
    rows += [("jobs", old_row(name, **columns)) for name, columns in OLD_JOBS.items()]
    with closing(db), db.transaction() as connection:
        for table, row in rows:
            values = ", ".join(f":{column}" for column in row)
            insert = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({values})"
            connection.execute(sa.text(insert), row)
    queue = Queue(tmp_path, url)
    with closing(queue.service):
        yield queue


def stored(queue, name):
    return views.find(queue.db, ID[name], None)


def test_every_job_has_its_true_place_and_only_queued_ones_await_a_prompt(upgraded):
    jobs = {name: stored(upgraded, name) for name in NAMES}
    assert [job.place for job in jobs.values()] == list(range(1, len(NAMES) + 1))
    awaiting = [name for name, job in jobs.items() if job.awaits_prompt]
    assert awaiting == ["leased", "unasked", "postponed"]


def test_the_upsamplers_backoff_leaves_the_columns_of_attempts(upgraded):
    job = stored(upgraded, "postponed")
    assert (job.not_before, job.deferrals, job.error_message) == (None, 0, None)
    assert (job.upsampling_due_at.year, job.upsampling_failures) == (2020, 9)
    assert upgraded.get(job.id).warnings == [OUTAGE]
    assert upgraded.get(ID["refused"]).error.message == "No"
    assert stored(upgraded, "cancelled").error_message is None


def test_attempts_and_their_backoff_are_kept(upgraded):
    job = stored(upgraded, "backing_off")
    assert (job.attempt_number, job.attempts_used, job.deferrals) == (3, 1, 2)
    assert (job.not_before.year, job.upsampling_due_at) == (2999, None)
    assert upgraded.get(ID["running"]).attempts == 1


def test_waiting_jobs_are_upsampled_and_then_claimed_in_their_old_order(upgraded):
    replica = upgraded.join()
    assert upgraded.claim(replica).job.id == ID["upsampled"]
    for name in ("unasked", "postponed"):
        job = upsampling.take(upgraded.db, 1, lease=60)
        assert job.id == ID[name]
        upsampling.complete(upgraded.db, job, Upsampled(ANSWER, "a-model"))
    assert upsampling.take(upgraded.db, 1, lease=60) is None
    claimed = [upgraded.claim(replica).job.id for _ in range(4)]
    assert claimed == [ID[name] for name in ("unasked", "postponed", "second_retry", "keyed")]
    assert upgraded.claim(replica) is None


def test_retries_keep_their_chain(upgraded):
    def relations(name):
        return history.relations_of(upgraded.db, stored(upgraded, name))

    assert relations("failed").retries == [ID["first_retry"], ID["second_retry"]]
    assert relations("second_retry").retry_of == ID["first_retry"]
    assert relations("keyed").retry_of is None
    assert history.retry(upgraded.service, ID["failed"], None).id == ID["second_retry"]
    upgraded.service.cancel(ID["second_retry"], None)
    third = history.retry(upgraded.service, ID["failed"], None)
    assert relations("failed").retries[2:] == [third.id]


def test_the_database_refuses_to_run_a_job_that_awaits_its_prompt(upgraded):
    run = "UPDATE jobs SET status = 'running', lease_until = created_at WHERE id = :id"
    with pytest.raises(sa.exc.IntegrityError, match="jobs_awaits_prompt"):
        upgraded.sql(run, id=ID["unasked"])
